#include "cpu/pairwise/kernel_mixture.h"

#include "cpu/simd_math.h"

namespace pdavi::PDAVI_ISA {
namespace {

using formulas::KernelFormulas;
using formulas::PairStatistic;

// Each squaring doubles the relative error, so a chain of exponentials restarts after this many.
constexpr int kMaxChainSquarings = 4;
// Rows evaluated together, so that their dependency chains overlap.
template <class T>
constexpr int kInterleavedRows = std::min(4, kLanes<T>);

struct ScalarMath {
  template <class V>
  static V constant(double value) {
    return value;
  }
  static double exp2(double x) { return std::exp2(x); }
  static double rsqrt(double x) { return 1 / std::sqrt(x); }
  static double reciprocal(double x) { return 1 / x; }
};

// The term's weight before it is normalised.
template <class Formula>
double compute_term_weight(double rate) {
  if constexpr (Formula::kIsExponential)
    rate *= Formula::template compute_value_and_derivative<ScalarMath>(0.0).derivative;
  if (Formula::kStatistic == PairStatistic::dot_product) return rate;
  return Formula::kStatistic == PairStatistic::distance ? -rate : -2 * rate;
}

// Reorders terms of one exponential kind, sorted by rate, into chains in which each rate is 2 or 4 times the previous.
// The tolerance admits σs that were rounded to T.
template <class T>
void build_squaring_chains(KernelTerm<T>* term, KernelTerm<T>* end) {
  constexpr double kTolerance = 4 * std::numeric_limits<T>::epsilon();
  double chain_rate = term->exact_rate;
  int chain_squarings = 0;
  for (++term; term < end; ++term) {
    for (int squarings = 1; squarings <= std::min(2, kMaxChainSquarings - chain_squarings); ++squarings) {
      const double rate = chain_rate * (1 << (chain_squarings + squarings));
      KernelTerm<T>* match = std::find_if(
          term, end, [&](const KernelTerm<T>& other) { return std::abs(other.exact_rate - rate) < kTolerance * rate; });
      if (match == end) continue;
      std::rotate(term, match, match + 1);
      term->squarings = squarings;
      break;
    }
    chain_squarings = term->squarings ? chain_squarings + term->squarings : 0;
    if (!term->squarings) chain_rate = term->exact_rate;
  }
}

template <class Term>
Term* find_kind_end(Term* first, Term* end) {
  return std::find_if(first, end, [&](const Term& term) { return term.kind != first->kind; });
}

// Evaluates the terms of one kind. If `accumulate`, adds to the outputs and ignores `shift`.
// `IsOnlyTerm` compiles the loop over terms away, which keeps the constants in registers.
template <class Formula, bool WithCoefficients, bool IsOnlyTerm, class T>
__attribute__((noinline)) void evaluate_terms(const KernelTerm<T>* first, const KernelTerm<T>* end, RowGroup group,
                                              const T* statistics, T shift, bool accumulate, T* values,
                                              T* coefficients) {
  constexpr int rows = kInterleavedRows<T>;
  constexpr Index stride = kTileStride<T>;
  constexpr bool is_distance = Formula::kStatistic == PairStatistic::distance;
  const KernelTerm<T> only_term = *first;
  if constexpr (IsOnlyTerm) first = &only_term, end = first + 1, accumulate = false;
  for (Index row = 0; row < group.row_count; row += rows) {
    for (Index offset = row * stride + group.first_column; offset < row * stride + group.column_end;
         offset += kLanes<T>) {
      Vec<T> statistic[rows], kernel[rows] = {}, value[rows], coefficient[rows] = {};
      PDAVI_UNROLL for (int r = 0; r < rows; ++r) {
        statistic[r] = load(statistics + offset + r * stride);
        if constexpr (is_distance) statistic[r] = Math::sqrt(statistic[r]);
        value[r] = accumulate ? load(values + offset + r * stride) : splat(-shift);
      }
      for (const KernelTerm<T>* term = first; term < end; ++term) {
        if (Formula::kIsExponential && !IsOnlyTerm && term->squarings) {
          PDAVI_UNROLL for (int r = 0; r < rows; ++r)
            kernel[r] *= kernel[r];
          if (term->squarings == 2) PDAVI_UNROLL
            for (int r = 0; r < rows; ++r) kernel[r] *= kernel[r];
        } else {
          PDAVI_UNROLL for (int r = 0; r < rows; ++r) {
            const auto result = Formula::template compute_value_and_derivative<Math>(statistic[r] * term->rate);
            kernel[r] = result.value;
            if constexpr (!Formula::kIsExponential) coefficient[r] += result.derivative * term->weight;
          }
        }
        PDAVI_UNROLL for (int r = 0; r < rows; ++r) {
          value[r] += kernel[r];
          if constexpr (Formula::kIsExponential) coefficient[r] += kernel[r] * term->weight;
        }
      }
      PDAVI_UNROLL for (int r = 0; r < rows; ++r) {
        store(values + offset + r * stride, value[r]);
        if constexpr (WithCoefficients) {
          if constexpr (is_distance) {
            // Exponentials saturate the multiply-add units, and leave the divider time for a division.
            const Vec<T> quotient = Formula::kIsExponential
                                        ? coefficient[r] / statistic[r]
                                        : coefficient[r] * Math::approximate_reciprocal(statistic[r]);
            coefficient[r] = statistic[r] == 0 ? Vec<T>{} : quotient;
          }
          T* address = coefficients + offset + r * stride;
          store(address, accumulate ? coefficient[r] + load(address) : coefficient[r]);
        }
      }
    }
  }
}

}  // namespace

template <class T>
AccuracyRequirements KernelMixture<T>::compute_requirements(const KernelTerm<T>* terms, Index term_count,
                                                            double mean_squared_distance) {
  AccuracyRequirements requirements;
  for (const KernelTerm<T>* term = terms; term < terms + term_count; ++term) {
    KernelFormulas::dispatch(term->kind, [&](auto formula) {
      constexpr bool is_distance = formula.kStatistic == PairStatistic::distance;
      requirements.is_dot_product |= formula.kStatistic == PairStatistic::dot_product;
      requirements.has_distance_terms |= is_distance;
      double& sigma = is_distance ? requirements.distance_sigma : requirements.smooth_sigma;
      if (formula.kHasBandwidth) sigma = std::min(sigma, term->sigma);
    });
  }
  requirements.unit_length = std::min(requirements.smooth_sigma, requirements.distance_sigma);
  // A distance has a gradient of unit length however far below σ it is, so its square must not underflow.
  if (requirements.smooth_sigma == kInfinity<double> || requirements.has_distance_terms)
    if (mean_squared_distance > 0 && !requirements.is_dot_product)
      requirements.unit_length = std::min(requirements.unit_length, std::sqrt(mean_squared_distance));
  return requirements;
}

template <class T>
KernelMixture<T>::KernelMixture(KernelTerm<T>* terms, Index term_count, double scale, Index width)
    : gradient_factor(0), terms_(terms), terms_end_(terms + term_count) {
  KernelTerm<T>* const end = terms + term_count;
  for (KernelTerm<T>* term = terms; term < end; ++term) {
    KernelFormulas::dispatch(term->kind, [&](auto formula) {
      const double rate = formulas::compute_rate<decltype(formula)>(term->sigma * scale, width);
      term->exact_rate = formulas::clamp_min<double>(rate, std::numeric_limits<T>::min());  // 0 · ∞ would be NaN
      const double weight = compute_term_weight<decltype(formula)>(term->exact_rate);
      if (!(std::abs(weight) <= std::abs(gradient_factor))) gradient_factor = weight;
    });
    term->rate = T(term->exact_rate);
    term->squarings = 0;
  }
  std::sort(terms, end, [](const KernelTerm<T>& a, const KernelTerm<T>& b) {
    if (a.kind != b.kind) return a.kind < b.kind;
    return a.exact_rate < b.exact_rate || (!std::isnan(a.exact_rate) && std::isnan(b.exact_rate));
  });
  for (KernelTerm<T>*first = terms, *kind_end; first < end; first = kind_end) {
    kind_end = find_kind_end(first, end);
    KernelFormulas::dispatch(first->kind, [&](auto formula) {
      if (formula.kIsExponential) build_squaring_chains(first, kind_end);
      for (KernelTerm<T>* term = first; term < kind_end; ++term)
        term->weight = T(compute_term_weight<decltype(formula)>(term->exact_rate) / gradient_factor);
    });
  }
}

template <class T>
double KernelMixture<T>::compute_value(double statistic) const {
  double value = 0;
  for (const KernelTerm<T>* term = terms_; term < terms_end_; ++term) {
    KernelFormulas::dispatch(term->kind, [&](auto formula) {
      const double argument = formula.kStatistic == PairStatistic::distance ? std::sqrt(statistic) : statistic;
      value += formula.template compute_value_and_derivative<ScalarMath>(argument * term->exact_rate).value;
    });
  }
  return value;
}

template <class T>
void KernelMixture<T>::evaluate(const RowGroup& group, const T* statistics, T shift, T* values, T* coefficients) const {
  alignas(64) T copy[kLanes<T> * kTileStride<T>];
  const bool has_one_kind = terms_->kind == terms_end_[-1].kind;
  if (!has_one_kind) {  // the first kind's outputs may overwrite the statistics
    std::copy_n(statistics, kLanes<T> * kTileStride<T>, copy);
    statistics = copy;
  }
  for (const KernelTerm<T>*first = terms_, *kind_end; first < terms_end_; first = kind_end) {
    kind_end = has_one_kind ? terms_end_ : find_kind_end(first, terms_end_);
    KernelFormulas::dispatch(first->kind, [&](auto formula) {
      using Formula = decltype(formula);
      constexpr std::array variants{evaluate_terms<Formula, false, false, T>, evaluate_terms<Formula, true, false, T>,
                                    evaluate_terms<Formula, false, true, T>, evaluate_terms<Formula, true, true, T>};
      variants[(coefficients != nullptr) + 2 * (terms_end_ - terms_ == 1)](first, kind_end, group, statistics, shift,
                                                                           first != terms_, values, coefficients);
    });
  }
}

template class KernelMixture<float>;
template class KernelMixture<double>;

}  // namespace pdavi::PDAVI_ISA
