// Jensen-Shannon divergence of rows against centres, and the pseudo-labels that follow from it. Tiled like a matrix
// product, with the lanes along the rows' width, so that neither side needs transposing.
#include "cpu/distributions.h"
#include "cpu/operations.h"
#include "cpu/threads.h"
#include "formulas/divergence.h"

namespace pdavi::PDAVI_ISA {
namespace {

// A register tile has one sum per lane, so that one `sum_each_vector` finishes it: 4 x 4 with AVX-512's 16 floats.
template <class T>
constexpr int kTileCenters = kLanes<T> >= 16 ? 4 : 2;
template <class T>
constexpr int kTileRows = kLanes<T> / kTileCenters<T>;
// Rows that share one pass over the centres.
constexpr Index kBlockRows = 8;
// Vectors summed before the lanes are, which bounds the sums' rounding error.
constexpr Index kDepthVectors = 32;

// -(2 - w) log2(1 - w / 2) / w on [0, 1]: Chebyshev fits, exact at 0 and accurate to 1e-7 and 5e-16.
template <class T>
constexpr auto get_log_ratio_coefficients() {
  if constexpr (sizeof(T) == 4) {
    return std::array{1.44269504f,     -0.360673814f,   -0.0601070506f, -0.0151101328f,
                      -0.00403711267f, -0.00275101016f, 0.00106309783f, -0.00107892571f};
  } else {
    return std::array{formulas::kLog2E,       -0.36067376022224108,    -0.060112293370243291,   -0.015028073355040985,
                      -0.0045084215332282137, -0.0015028166235100294,  -0.00053660585215488145, -0.00020214032056780196,
                      -7.3542506763409815e-5, -4.9650353570410025e-5,  3.9094836950026356e-5,   -0.00011356447445421707,
                      0.0001641092720252395,  -0.00018756060109856696, 0.00014851952240635185,  -8.072954182145902e-5,
                      2.6607010172889939e-5,  -4.2127758231526558e-6};
  }
}

// The same as a parabola around each multiple of 1/31, through its three Chebyshev nodes. Each coefficient is fitted
// after the one above it has been rounded.
constexpr std::array<std::array<float, 32>, 3> fit_log_ratio_parabolas() {
  const auto compute_exact = [](double w) {
    constexpr auto series = get_log_ratio_coefficients<double>();
    double sum = 0;
    for (std::size_t i = series.size(); i-- > 0;) sum = sum * w + series[i];
    return sum;
  };
  std::array<std::array<float, 32>, 3> table{};
  for (int interval = 0; interval < 32; ++interval) {
    const double w = interval / 31.0, h = 0.8660254037844386 / 62;
    const float square = table[2][interval] =
        float((compute_exact(w + h) - 2 * compute_exact(w) + compute_exact(w - h)) / (2 * h * h));
    const float linear = table[1][interval] =
        float((compute_exact(w + h) - compute_exact(w - h)) / (2 * h) - 2 * square * w);
    table[0][interval] = float(compute_exact(w) - (square * w + linear) * w);
  }
  return table;
}

template <class V>
PDAVI_INLINE V compute_log_ratio(V w) {
#ifdef __AVX512F__
  if constexpr (sizeof(Lane<V>) == 4) {  // looked up in registers, which offloads the multiply-add units
    static constexpr auto table = fit_log_ratio_parabolas();
    const __m512i interval = __m512i(w * 31 + FloatFormat<float>::integer_shift);
    const auto look_up_coefficient = [&](int power) PDAVI_LAMBDA {
      return V(_mm512_permutex2var_ps(load(&table[power][0]), interval, load(&table[power][16])));
    };
    return (look_up_coefficient(2) * w + look_up_coefficient(1)) * w + look_up_coefficient(0);
  }
#endif
  constexpr auto coefficients = get_log_ratio_coefficients<Lane<V>>();
  return evaluate_polynomial(w, coefficients);
}

template <class V>
PDAVI_INLINE V compute_abs(V value) {
  using T = Lane<V>;
  return V(Vec<Bits<T>>(value) & std::numeric_limits<Bits<T>>::max());
}

// Of positive numbers, which order as their bits do. The integer units are idle here, unlike the floating-point units.
template <class V>
PDAVI_INLINE V min_positive(V a, V b) {
#ifdef __AVX2__
  using Integers = Vec<Bits<Lane<V>>>;
  if constexpr (sizeof(Lane<V>) == 4) return V(Integers(a) < Integers(b) ? Integers(a) : Integers(b));
#endif
  return a < b ? a : b;
}

// Distributions that interleave, by vector, each probability with its reciprocal and its logarithm.
template <class T>
struct ExpandedDistributions : Distributions<T> {
  ExpandedDistributions(T* data, Index width) : Distributions<T>{data, width, get_stride(width)} {}
  static Index get_stride(Index width) { return 3 * get_padded_stride<T>(width); }

  // Expands a row of probabilities in place, from its end.
  void expand_row(Index row, T scale) const {
    T* values = (*this)[row];
    for (Index k = round_up(this->width, kLanes<T>) - kLanes<T>; k >= 0; k -= kLanes<T>) {
      const Vec<T> p = load(values + k);
      store(values + 3 * k, p);
      store(values + 3 * k + kLanes<T>, 1 / p);
      store(values + 3 * k + 2 * kLanes<T>, Math::log2(p * scale));
    }
  }
};

// Adds p log2(2p / (p + q)) + q log2(2q / (p + q)) for one vector of two expanded rows. With w = |p - q| / max(p, q),
// that is |p - q| · compute_log_ratio(w) - min(p, q) · |log2 p - log2 q|: no logarithm is left to take, and both parts
// vanish with p - q, so similar rows do not cancel.
template <class T>
PDAVI_INLINE Vec<T> add_term(Vec<T> sum, const T* p, const T* q) {
  constexpr int reciprocal = kLanes<T>, logarithm = 2 * kLanes<T>;
  const Vec<T> difference = compute_abs(load(p) - load(q));
  const Vec<T> w = difference * min_positive(load(p + reciprocal), load(q + reciprocal));
  sum -= min_positive(load(p), load(q)) * compute_abs(load(p + logarithm) - load(q + logarithm));
  return sum + difference * compute_log_ratio(w);
}

// The terms' sums for a register tile of pairs, a lane each.
template <class T>
PDAVI_INLINE Vec<T> sum_tile(const T* p, const T* q, Index width, Index stride) {
  constexpr int rows = kTileRows<T>, centers = kTileCenters<T>;
  Vec<T> total{}, compensation{};
  for (Index begin = 0; begin < width; begin += kDepthVectors * kLanes<T>) {
    Vec<T> sums[rows * centers] = {};
    for (Index k = begin; k < std::min(width, begin + kDepthVectors * kLanes<T>); k += kLanes<T>) {
      PDAVI_UNROLL for (int r = 0; r < rows; ++r) {
        PDAVI_UNROLL for (int c = 0; c < centers; ++c)
          sums[r * centers + c] = add_term(sums[r * centers + c], p + r * stride + 3 * k, q + c * stride + 3 * k);
      }
    }
    const Vec<T> partial_sum = sum_each_vector(sums) - compensation, next = total + partial_sum;  // Kahan's summation
    compensation = (next - total) - partial_sum;
    total = next;
  }
  return total;
}

// The centres, prepared once for all rows.
template <class T>
class CenterComparison {
 public:
  const Index class_count;
  const int thread_count;

  CenterComparison(Index max_threads, In x, In centers, bool from_logits, Scratch& scratch)
      : class_count(centers.rows),
        thread_count(choose_comparison_thread_count<T>(max_threads, x.rows, class_count, x.columns)),
        x_(x),
        from_logits_(from_logits),
        padded_class_count_(round_up(class_count, kLanes<T>)),
        centers_(scratch.allocate<T>(round_up(class_count, kTileCenters<T>) *
                                     ExpandedDistributions<T>::get_stride(x.columns)),
                 x.columns),
        rows_(scratch, thread_count, kBlockRows * centers_.stride),
        results_(scratch, thread_count, kBlockRows * padded_class_count_) {
    const int center_thread_count = choose_comparison_thread_count<T>(max_threads, class_count, 0, x.columns);
    const auto for_each_center = [&](auto body) {
      for_each_partition(center_thread_count, round_up(class_count, kTileCenters<T>), 1,
                         [&](int, Index begin, Index end) {
                           for (Index c = begin; c < end; ++c) body(c);
                         });
    };
    for_each_center([&](Index c) { centers_.set_row(c, centers, c, from_logits); });
    scale_ = choose_logarithm_scale<T>(centers_, class_count);
    for_each_center([&](Index c) { centers_.expand_row(c, scale_); });
  }

  // Calls `body(worker, row, its divergences)` for each row of x; `body` may overwrite them.
  template <class Body>
  void for_each_row(Body body) const {
    for_each_partition(thread_count, x_.rows, kTileRows<T>, [&](int worker, Index begin, Index end) {
      const ExpandedDistributions<T> block(rows_[worker], centers_.width);
      for (Index first = begin; first < end; first += kBlockRows) {
        const Index count = std::min(kBlockRows, end - first);
        for (Index r = 0; r < round_up(count, kTileRows<T>); ++r) {
          block.set_row(r, x_, first + r, from_logits_);
          block.expand_row(r, scale_);
        }
        compare_block(block, count, results_[worker]);
        for (Index r = 0; r < count; ++r) {
          T* result = results_[worker] + r * padded_class_count_;
          for_each_vector<T>(0, class_count, [&](auto slice) PDAVI_LAMBDA {
            store(result + slice.offset, formulas::compute_js_divergence<T>(slice.load(result)));
          });
          body(worker, first + r, result);
        }
      }
    });
  }

 private:
  __attribute__((noinline)) void compare_block(const ExpandedDistributions<T> block, Index count, T* results) const {
    constexpr int rows = kTileRows<T>, columns = kTileCenters<T>;
    for (Index c = 0; c < class_count; c += columns) {
      for (Index first = 0; first < count; first += rows) {
        T sums[kLanes<T>];
        store(sums, sum_tile(block[first], centers_[c], block.width, block.stride));
        PDAVI_UNROLL for (int r = 0; r < rows; ++r)
          std::memcpy(results + (first + r) * padded_class_count_ + c, sums + r * columns, columns * sizeof(T));
      }
    }
  }

  const Matrix x_;
  const bool from_logits_;
  const Index padded_class_count_;
  const ExpandedDistributions<T> centers_;
  const PerWorker<T> rows_, results_;
  T scale_;
};

template <class T>
void compute_pseudo_labels(Index max_threads, In x, In centers, T rate, T threshold, Index* labels, T* confidence,
                           T* class_mass) {
  Scratch scratch;
  const CenterComparison<T> comparison(max_threads, x, centers, true, scratch);
  const Index class_count = centers.rows;
  const PerWorker<double> masses(scratch, comparison.thread_count, class_count);
  for (int worker = 0; worker < comparison.thread_count; ++worker) std::fill_n(masses[worker], class_count, 0.0);

  comparison.for_each_row([&](int worker, Index row, T* values) {
    for (Index c = 0; c < class_count; c += kLanes<T>) store(values + c, -load(values + c));
    const T max_similarity = find_maximum(values, class_count);
    labels[row] =
        (std::find(values, values + class_count, max_similarity) - values) % class_count;  // none is found among NaNs
    const T max_probability = 1 / T(sum_vectors<T>(class_count, [&](auto slice) PDAVI_LAMBDA {
                                const Vec<T> weight =
                                    Math::exp2((slice.load(values, -kInfinity<T>) - max_similarity) * rate);
                                store(values + slice.offset, weight);
                                return weight;
                              }));
    confidence[row] = max_probability;
    if (max_probability < threshold) return;
    double* mass = masses[worker];
    for (Index c = 0; c < class_count; ++c) mass[c] += values[c] * max_probability;
  });

  for (Index c = 0; c < class_count; ++c) {
    double total = threshold != threshold ? threshold : 0;
    for (int worker = 0; worker < comparison.thread_count; ++worker) total += masses[worker][c];
    class_mass[c] = T(total);
  }
}

}  // namespace

void js_divergence(Index max_threads, In x, In centers, bool from_logits, Out divergence) {
  advise_huge_pages(divergence);
  dispatch_accumulator_type(x, [&](auto zero) {
    using T = decltype(zero);
    Scratch scratch;
    CenterComparison<T>(max_threads, x, centers, from_logits, scratch)
        .for_each_row([&](int, Index row, const T* values) {
          std::copy_n(values, centers.rows, static_cast<T*>(divergence.data) + row * centers.rows);
        });
  });
}

void pseudo_label(Index max_threads, In x, In centers, const Setting& temperature, const Setting& threshold, Out labels,
                  Out confidence, Out class_mass) {
  dispatch_accumulator_type(x, [&](auto zero) {
    using T = decltype(zero);
    // Kept finite and above zero, so that neither the best class nor the padding gives 0 · inf.
    const double rate = std::clamp<double>(formulas::compute_similarity_rate(get_element<double>(temperature)),
                                           std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
    compute_pseudo_labels(max_threads, x, centers, T(rate), get_element<T>(threshold), static_cast<Index*>(labels.data),
                          static_cast<T*>(confidence.data), static_cast<T*>(class_mass.data));
  });
}

}  // namespace pdavi::PDAVI_ISA
