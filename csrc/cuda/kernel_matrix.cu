// The kernel matrix for calls whose time is dominated by launches. The forward pass is one launch, including the
// bandwidth estimate. The backward pass is one launch if the stored matrix gives the gradient coefficients, and
// otherwise a first launch recomputes them.
#include "cuda/kernel_mixture.h"
#include "cuda/moments.h"
#include "cuda/pair_gradient.h"
#include "cuda/pair_tiles.h"
#include "cuda/small_sets.h"

namespace pdavi::cuda {
namespace {

// Every block estimates the bandwidth itself, so the blocks are limited for each entry and for the whole batch.
constexpr Index kMaxBlocksPerEntry = 256, kTargetBlockCount = 2048;

// The whole block calls this.
template <class Element>
PDAVI_DEVICE double compute_mean_squared_distance(const MatrixRows<Element>& x, const MatrixRows<Element>& y,
                                                  bool symmetric) {
  double total = 0;
  for (Index column = threadIdx.x; column < x.matrix.columns; column += kBlockSize) {
    const double origin = x.size() ? x(0, column) : 0;
    ColumnMoments x_moments, y_moments;
    x_moments.add_rows(x, column, origin);
    if (symmetric) y_moments = x_moments;
    else y_moments.add_rows(y, column, origin);
    total += compute_mean_squared_difference(x_moments, x.size(), y_moments, y.size());
  }
  return reduce_sum(kBlockSize, total);
}

// Stores each pair's kernel value, or if kCoefficients its gradient coefficient, in the (batch, n, m) `output`.
template <class Element, bool kCoefficients, class T = Accumulator<Element>>
PDAVI_KERNEL(2)
evaluate_tiles_kernel(Matrix x_batch, Matrix y_batch, bool symmetric, const __grid_constant__ KernelMixture<T> mixture,
                      Index blocks_per_entry, void* output) {
  using Output = std::conditional_t<kCoefficients, T, Element>;
  const BatchedBlockIndex index(blocks_per_entry);
  const Matrix x = x_batch.get_batch_entry(index.entry), y = y_batch.get_batch_entry(index.entry);
  const MatrixRows<Element> x_rows{x}, y_rows{y};
  const bool estimates_bandwidth = !kCoefficients && mixture.has_relative_scale;
  const double mean = estimates_bandwidth ? compute_mean_squared_distance(x_rows, y_rows, symmetric) : 0;
  KernelTerm<T>* terms = mixture.get_block_terms();
  if (get_warp_index() == 0)
    mixture.resolve_terms(mixture.get_all_kernels(), index.entry, mean, x.columns, !kCoefficients && index.block == 0,
                          terms);
  __syncthreads();

  const Index y_tiles = ceil_div(y.rows, kTileSize);
  for (Index tile = index.block; tile < ceil_div(x.rows, kTileSize) * y_tiles; tile += blocks_per_entry) {
    const Index x_begin = tile / y_tiles * kTileSize, y_begin = tile % y_tiles * kTileSize;
    const Vector<T, 1> statistic{
        compute_tile_statistic(x_rows, x_begin, y_rows, y_begin, {0, x.columns}, mixture.is_dot_product)};
    const auto result = evaluate_kernels(terms, mixture.get_all_kernels(), mixture.is_dot_product, statistic);
    const Index i = x_begin + get_tile_row(), j = y_begin + get_tile_column();
    if (i < x.rows && j < y.rows)
      static_cast<Output*>(output)[(index.entry * x.rows + i) * y.rows + j] =
          Output(kCoefficients ? result.coefficients[0] : result.values[0]);
  }
}

template <class Element, bool kCoefficients>
void launch_tiles(Index stream, In x, In y, const KernelSpec& spec, void* output, void* sigmas) {
  const Matrix& others = y.present ? y : x;
  const Index max_blocks = std::min(kMaxBlocksPerEntry, ceil_div(kTargetBlockCount, x.batch_size));
  const Index blocks_per_entry =
      std::clamp<Index>(ceil_div(x.rows, kTileSize) * ceil_div(others.rows, kTileSize), 1, max_blocks);
  const Index block_count = x.batch_size * blocks_per_entry;
  const KernelMixtureOwner<Accumulator<Element>> mixture(stream, spec, block_count, sigmas);
  launch_kernel(evaluate_tiles_kernel<Element, kCoefficients>, block_count, stream, x, others, !y.present,
                mixture.get(), blocks_per_entry, output);
}

// The gradient of `rows` is Σ_j grad_ij · factors_ij · (others_j - rows_i).
struct GradientSide {
  Matrix grad, factors, rows, others, result;

  PDAVI_INLINE Index count_blocks() const {
    return ceil_div(result.rows, kGradientRows) * ceil_div(result.columns, kBlockSize);
  }
};

struct GradientOptions {
  bool symmetric, is_dot_product;
  // If `value_ratio` is not 0 the factors are kernel values, and the gradient is multiplied by `value_ratio` / σ².
  double value_ratio;
  Matrix sigmas;
};

template <class Element, class Factor, class T = Accumulator<Element>>
PDAVI_DEVICE void store_side_gradient(const GradientSide& side, const GradientOptions& options, Index entry,
                                      Index block) {
  const Matrix grad = side.grad.get_batch_entry(entry), factors = side.factors.get_batch_entry(entry);
  const Matrix rows = side.rows.get_batch_entry(entry), others = side.others.get_batch_entry(entry);
  const Matrix result = side.result.get_batch_entry(entry);
  T inverse_sigma = 1, ratio = 1;  // applied one at a time, because 1 / σ² may overflow
  if (options.value_ratio != 0) {
    inverse_sigma = T(1 / formulas::replace_zero_sigma(load_element<double>(options.sigmas, entry, 0)));
    ratio = T(options.value_ratio);
  }
  const Index stripe_count = ceil_div(rows.columns, kBlockSize), first_row = block / stripe_count * kGradientRows;
  const auto get_coefficients = [&](Index other) {
    Vector<T, kGradientRows> coefficients{};
#pragma unroll
    for (int i = 0; i < kGradientRows; ++i) {
      const Index row = first_row + i;
      if (row >= rows.rows) continue;
      const T upstream =
          load_element<T>(grad, row, other) + (options.symmetric ? load_element<T>(grad, other, row) : 0);
      coefficients[i] = upstream * T(get_element<Factor>(factors, row, other));
    }
    return coefficients;
  };
  accumulate_gradient(MatrixRows<Element>{rows}, first_row, MatrixRows<Element>{others},
                      {block % stripe_count * kBlockSize, rows.columns}, options.is_dot_product, get_coefficients,
                      [&](Index row, Index column, T sum) {
                        get_element<Element>(result, row, column) =
                            Element(others.rows ? sum * ratio * inverse_sigma * inverse_sigma : 0);
                      });
}

template <class Element, class Factor>
PDAVI_KERNEL(2)
compute_gradients_kernel(GradientSide x, GradientSide y, GradientOptions options) {
  const BatchedBlockIndex index(x.count_blocks() + y.count_blocks());
  if (index.block < x.count_blocks()) store_side_gradient<Element, Factor>(x, options, index.entry, index.block);
  else store_side_gradient<Element, Factor>(y, options, index.entry, index.block - x.count_blocks());
}

}  // namespace

void kernel_matrix(Index stream, In x, In y, const KernelSpec& spec, Out kernel, Out sigmas) {
  if (is_small_set_batch(x, kernel.rows, kernel.columns, spec.kinds))
    return launch_small_kernel_matrix(stream, x, y, spec, kernel, sigmas);
  dispatch_element_type(
      x, [&](auto zero) { launch_tiles<decltype(zero), false>(stream, x, y, spec, kernel.data, sigmas.data); });
}

void kernel_matrix_backward(Index stream, In grad, In kernel, In x, In y, const KernelKinds& kinds, In sigmas,
                            Out grad_x, Out grad_y) {
  const KernelSpec spec{kinds, {{}, sigmas}, std::vector<bool>(kinds.size())};
  if (is_small_set_batch(x, grad.rows, grad.columns, kinds))
    return launch_small_kernel_matrix_backward(stream, grad, x, y, spec, grad_x, grad_y);
  const GradientOptions options{!y.present, is_dot_product_kind(kinds.at(0)),
                                kernel.present ? get_coefficient_to_value_ratio(kinds[0]) : 0, sigmas};
  const auto launch_gradients = [&](auto gradients_kernel, In factors) {
    const GradientSide x_side{grad, factors, x, y.present ? y : x, grad_x};
    const GradientSide y_side{grad.transposed(), factors.transposed(), y, x, grad_y};
    launch_kernel(gradients_kernel, x.batch_size * (x_side.count_blocks() + y_side.count_blocks()), stream, x_side,
                  y_side, options);
  };
  dispatch_element_type(x, [&](auto zero) {
    using Element = decltype(zero);
    using T = Accumulator<Element>;
    if (options.value_ratio != 0) return launch_gradients(compute_gradients_kernel<Element, Element>, kernel);
    const Index pair_count = grad.rows * grad.columns;
    const ScratchBuffer<T> coefficients(x.batch_size * pair_count);
    launch_tiles<Element, true>(stream, x, y, spec, coefficients.get(), nullptr);
    const DType dtype = sizeof(T) == 8 ? DType::float64 : DType::float32;
    launch_gradients(compute_gradients_kernel<Element, T>, {coefficients.get(), grad.rows, grad.columns, grad.columns,
                                                            1, dtype, true, x.batch_size, pair_count});
  });
}

}  // namespace pdavi::cuda
