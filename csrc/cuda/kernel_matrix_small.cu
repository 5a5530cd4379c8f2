// The kernel matrix of each of a batch of small sets: one block per set, one launch in each direction, and no scratch
// memory. The backward pass recomputes the statistics, which also select the form of its gradient.
#include "cuda/small_set_gradient.h"

namespace pdavi::cuda {
namespace {

// The whole block calls this. It stores the bandwidths if `mixture` has an output for them.
template <class Tile>
PDAVI_DEVICE auto evaluate_set(const Tile& tile, const KernelMixture<float>& mixture, Index width,
                               const typename Tile::Values& statistics) {
  const double mean = mixture.has_relative_scale ? tile.compute_mean(statistics) : 0;
  KernelTerm<float>* terms = mixture.get_shared_terms();
  if (get_warp_index() == 0)
    mixture.resolve_terms(mixture.get_all_kernels(), blockIdx.x, mean, width, mixture.sigmas != nullptr, terms);
  __syncthreads();
  return evaluate_kernels(terms, mixture.get_all_kernels(), mixture.is_dot_product, statistics);
}

template <class Tile>
PDAVI_KERNEL(2)
compute_small_matrix_kernel(Tile tile, Matrix x_batch, Matrix y_batch,
                            const __grid_constant__ KernelMixture<float> mixture, Matrix output) {
  __shared__ SetPanel panels[2];
  __shared__ RowAddress addresses[2][kMaxSetRows];
  const SetRows x(x_batch, blockIdx.x, addresses[0]), y(y_batch, blockIdx.x, addresses[1]);
  const auto statistics = compute_set_statistics<Tile>(x, y, mixture.is_dot_product, panels);
  const auto values = evaluate_set(tile, mixture, x_batch.columns, statistics).values;
  dispatch_set_element_type(output.dtype, [&](auto zero) {
    using Element = decltype(zero);
    Element* matrix = static_cast<Element*>(output.get_batch_entry(blockIdx.x).data);
    tile.for_each_pair([&](int pair, int row, int other, bool is_mirrored) {
      matrix[row * tile.other_count + other] = Element(values[pair]);
      if (is_mirrored) matrix[other * tile.other_count + row] = Element(values[pair]);
    });
  });
}

// Returns each pair's upstream gradient, plus that of its transpose in a symmetric matrix.
template <class Tile>
PDAVI_DEVICE typename Tile::Values load_upstream(const Tile& tile, const Matrix& grad) {
  typename Tile::Values upstream;
  dispatch_set_element_type(grad.dtype, [&](auto zero) {
    const MatrixRows<decltype(zero)> rows{grad};
    // The indices are clamped instead of tested, so that all loads are in flight at once.
    Tile::for_each_position([&](int pair, int i, int j) {
      const int row = formulas::clamp_max(Tile::get_row(i), tile.row_count - 1);
      const int other = formulas::clamp_max(Tile::get_other(j), tile.other_count - 1);
      upstream[pair] = Tile::kIsSymmetric ? rows(row, other) + rows(other, row) : rows(row, other);
    });
  });
  return upstream;
}

template <class Tile>
PDAVI_KERNEL(2)
compute_small_matrix_gradients_kernel(Tile tile, Matrix grad, Matrix x_batch, Matrix y_batch,
                                      const __grid_constant__ KernelMixture<float> mixture, Matrix grad_x,
                                      Matrix grad_y) {
  __shared__ SetPanel panels[2];
  __shared__ RowAddress addresses[2][kMaxSetRows];
  const Index entry = blockIdx.x;
  const SetRows x(x_batch, entry, addresses[0]), y(y_batch, entry, addresses[1]);
  const auto statistics = compute_set_statistics<Tile>(x, y, mixture.is_dot_product, panels);
  const auto upstream = load_upstream(tile, grad.get_batch_entry(entry));
  const GradientForm form = select_gradient_form(tile, statistics, mixture.is_dot_product);
  auto coefficients = evaluate_set(tile, mixture, x_batch.columns, statistics).coefficients;
#pragma unroll
  for (int pair = 0; pair < Tile::kPairCount; ++pair) coefficients[pair] *= upstream[pair];
  store_set_gradient(tile, coefficients, false, form, x, y, panels, grad_x.get_batch_entry(entry));
  if constexpr (!Tile::kIsSymmetric)
    store_set_gradient(tile, coefficients, true, form, y, x, panels, grad_y.get_batch_entry(entry));
}

// Calls `body(tile, others)`, where `others` is `y`, or `x` if `y` is absent.
template <class Body>
void dispatch_matrix_tile(In x, In y, Body body) {
  if (y.present) dispatch_register_tile<false>(x.rows, y.rows, [&](auto tile) { body(tile, y); });
  else dispatch_register_tile<true>(x.rows, x.rows, [&](auto tile) { body(tile, x); });
}

}  // namespace

void launch_small_kernel_matrix(Index stream, In x, In y, const KernelSpec& spec, Out kernel, Out sigmas) {
  const KernelMixtureOwner<float> mixture(stream, spec, x.batch_size, sigmas.data);
  dispatch_matrix_tile(x, y, [&](auto tile, In others) {
    launch_kernel(compute_small_matrix_kernel<decltype(tile)>, x.batch_size, stream, tile, x, others, mixture.get(),
                  kernel);
  });
}

void launch_small_kernel_matrix_backward(Index stream, In grad, In x, In y, const KernelSpec& spec, Out grad_x,
                                         Out grad_y) {
  const KernelMixtureOwner<float> mixture(stream, spec, x.batch_size, nullptr);
  dispatch_matrix_tile(x, y, [&](auto tile, In others) {
    launch_kernel(compute_small_matrix_gradients_kernel<decltype(tile)>, x.batch_size, stream, tile, grad, x, others,
                  mixture.get(), grad_x, grad_y);
  });
}

}  // namespace pdavi::cuda
