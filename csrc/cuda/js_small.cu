// Jensen-Shannon divergence for calls whose time is dominated by launches: one launch in each direction, with no
// scratch memory. A block processes one row, and recomputes the softmax of every row that it is compared with.
#include "cuda/distributions.h"
#include "cuda/js_small.h"

namespace pdavi::cuda {
namespace {

constexpr int kMaxRows = 256, kMaxColumns = 2048;  // of x or of the centres, for shared memory
// Repeating the softmax takes several times the tiled kernels' arithmetic. These bound it per block and in total.
constexpr Index kMaxBlockElements = 1 << 18, kMaxElements = 1 << 23;
constexpr int kLanesPerRow = 8, kRowsPerStep = kBlockSize / kLanesPerRow;  // threads along a row, and rows at a time

template <class T>
struct Softmax {
  T peak, inverse_total;
};

// The masses of row `row` of `matrix`, and of all rows of `others`.
template <class Element, class T = Accumulator<Element>>
struct RowComparison {
  const Matrix &matrix, &others;
  Index row;
  bool from_logits;
  const Softmax<T>* softmaxes;  // of `others`, followed by that of `row`

  // The whole block calls this. Equal rows get bitwise equal masses on either side.
  PDAVI_DEVICE RowComparison(const Matrix& matrix, Index row, const Matrix& others, bool from_logits)
      : matrix(matrix), others(others), row(row), from_logits(from_logits) {
    __shared__ Softmax<T> shared_softmaxes[kMaxRows + 1];
    softmaxes = shared_softmaxes;
    if (!from_logits) return;
    for (int first = 0; first <= get_other_count(); first += kRowsPerStep) {
      const int index = first + threadIdx.x / kLanesPerRow, columns = index <= get_other_count() ? get_width() : 0;
      const Element* logits =
          index < get_other_count() ? &get_element<Element>(others, index, 0) : &get_element<Element>(matrix, row, 0);
      const Index stride = index < get_other_count() ? others.column_stride : matrix.column_stride;
      T peak = -INFINITY, total = 0;
#pragma unroll 8
      for (int column = threadIdx.x % kLanesPerRow; column < columns; column += kLanesPerRow)
        peak = fmax(peak, T(logits[column * stride]));
      peak = reduce_max(kLanesPerRow, peak);
#pragma unroll 8
      for (int column = threadIdx.x % kLanesPerRow; column < columns; column += kLanesPerRow)
        total += compute_exp(T(logits[column * stride]) - peak);
      total = reduce_sum(kLanesPerRow, total);
      if (index <= get_other_count() && threadIdx.x % kLanesPerRow == 0) shared_softmaxes[index] = {peak, 1 / total};
    }
    __syncthreads();
  }

  PDAVI_DEVICE int get_other_count() const { return int(others.rows); }
  PDAVI_DEVICE int get_width() const { return int(matrix.columns); }
  PDAVI_DEVICE T get_row_mass(int column) const {
    return convert_to_mass(get_element<Element>(matrix, row, column), get_other_count());
  }
  PDAVI_DEVICE T get_other_mass(int other, int column) const {
    return convert_to_mass(get_element<Element>(others, other, column), other);
  }

 private:
  static PDAVI_DEVICE T compute_exp(T value) { return Math::exp2(value * T(formulas::kLog2E)); }

  PDAVI_DEVICE T convert_to_mass(Element value, int index) const {
    const Softmax<T> softmax = softmaxes[index];
    return compute_mass(from_logits ? compute_exp(T(value) - softmax.peak) * softmax.inverse_total : T(value),
                        get_width());
  }
};

// One block per row of x, and kLanesPerRow threads per centre.
template <class Element, class T = Accumulator<Element>>
PDAVI_KERNEL(2)
compute_divergences_kernel(Matrix x, Matrix centers, bool from_logits, T* result) {
  __shared__ T masses[kMaxColumns], self_terms[kMaxColumns];
  const RowComparison<Element> rows(x, blockIdx.x, centers, from_logits);
  for (int column = threadIdx.x; column < rows.get_width(); column += kBlockSize)
    self_terms[column] = compute_half_self_term(masses[column] = rows.get_row_mass(column));
  __syncthreads();
  for (int first = 0; first < rows.get_other_count(); first += kRowsPerStep) {
    const int center = first + threadIdx.x / kLanesPerRow,
              columns = center < rows.get_other_count() ? rows.get_width() : 0;
    T total = 0;
#pragma unroll(sizeof(T) == 4 ? 8 : 1)
    for (int column = threadIdx.x % kLanesPerRow; column < columns; column += kLanesPerRow) {
      const T q = rows.get_other_mass(center, column);
      total +=
          formulas::compute_mixture_term<Math>(masses[column], q) - (self_terms[column] + compute_half_self_term(q));
    }
    total = reduce_sum(kLanesPerRow, total);
    if (center < rows.get_other_count() && threadIdx.x % kLanesPerRow == 0)
      result[blockIdx.x * centers.rows + center] = DivergenceFinalizer<T>(rows.get_width())(total);
  }
}

// `grad` is (rows of `matrix`, rows of `others`).
struct GradientSide {
  Matrix grad, matrix, others, result;
};

struct GradientSides {
  GradientSide centers, x;
};

// One block per row of either side, and one thread per column. The centres, whose sums are usually longer, come first.
template <class Element, class T = Accumulator<Element>>
PDAVI_KERNEL(2)
compute_gradients_kernel(const __grid_constant__ GradientSides sides, bool from_logits) {
  constexpr int kLoadsInFlight = sizeof(T) == 4 ? 8 : 1;
  __shared__ T upstream[kMaxRows], derivatives[kMaxColumns];
  const Index class_count = sides.centers.matrix.rows,
              row = blockIdx.x < class_count ? blockIdx.x : blockIdx.x - class_count;
  const GradientSide& side = blockIdx.x < class_count ? sides.centers : sides.x;
  for (int other = threadIdx.x; other < side.others.rows; other += kBlockSize)
    upstream[other] = load_element<T>(side.grad, row, other);
  const RowComparison<Element> rows(side.matrix, row, side.others, from_logits);
  __syncthreads();
  T mean = 0;
  for (int column = threadIdx.x; column < rows.get_width(); column += kBlockSize) {
    const T p = rows.get_row_mass(column), row_log = formulas::compute_mixture_log<Math>(p, p);
    T sum = 0;
    for (int first = 0; first < rows.get_other_count(); first += kLoadsInFlight) {
      T q[kLoadsInFlight];  // all loaded before any is used; the compiler's unrolling would serialise the loads
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        q[i] = rows.get_other_mass(formulas::clamp_max(first + i, rows.get_other_count() - 1), column);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const T term = upstream[first + i] * (row_log - formulas::compute_mixture_log<Math>(p, q[i]));
        sum += first + i < rows.get_other_count() ? term : 0;
      }
    }
    mean += p / T(rows.get_width()) * (derivatives[column] = sum * T(formulas::kLn2 / 2));
  }
  mean = reduce_sum(kBlockSize, mean);
  for (int column = threadIdx.x; column < rows.get_width(); column += kBlockSize)
    get_element<Element>(side.result, row, column) = Element(
        compute_input_gradient(derivatives[column], mean, rows.get_row_mass(column), rows.get_width(), from_logits));
}

}  // namespace

bool is_small_js(In x, In centers) {
  const Index rows = std::max(x.rows, centers.rows);
  return rows <= kMaxRows && x.columns <= kMaxColumns && rows * x.columns <= kMaxBlockElements &&
         x.rows * centers.rows * x.columns <= kMaxElements;
}

void launch_small_js_divergence(Index stream, In x, In centers, bool from_logits, Out divergence) {
  dispatch_element_type(x, [&](auto zero) {
    using Element = decltype(zero);
    launch_kernel(compute_divergences_kernel<Element>, x.rows, stream, x, centers, from_logits,
                  static_cast<Accumulator<Element>*>(divergence.data));
  });
}

void launch_small_js_divergence_backward(Index stream, In grad, In x, In centers, bool from_logits, Out grad_x,
                                         Out grad_centers) {
  const GradientSides sides{{grad.transposed(), centers, x, grad_centers}, {grad, x, centers, grad_x}};
  dispatch_element_type(x, [&](auto zero) {
    launch_kernel(compute_gradients_kernel<decltype(zero)>, x.rows + centers.rows, stream, sides, from_logits);
  });
}

}  // namespace pdavi::cuda
