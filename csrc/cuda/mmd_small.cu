// The MMD of each of a batch of small sets, with its bandwidths and gradient: one block per set, one launch, and no
// scratch memory.
#include "cuda/mmd_estimator.h"
#include "cuda/small_set_gradient.h"

namespace pdavi::cuda {
namespace {

template <class Tile>
PDAVI_KERNEL(2)
compute_small_mmd_kernel(Tile tile, MmdEstimator estimator, const __grid_constant__ KernelMixture<float> mixture,
                         float* values, Matrix gradients) {
  __shared__ SetPanel panels[2];
  __shared__ RowAddress addresses[kMaxSetRows];
  __shared__ float weights[kMaxSetRows];
  __shared__ SideNormalization sides[2];
  __shared__ ReferenceValues<float> reference;
  const Index entry = blockIdx.x;
  const SetRows rows(estimator.x, estimator.y, entry, addresses);
  const auto statistics = compute_set_statistics<Tile>(rows, rows, mixture.is_dot_product, panels);
  const double mean = tile.compute_mean(statistics);

  KernelTerm<float>* terms = mixture.get_shared_terms();
  if (get_warp_index() < 2) {
    estimator.normalize_weights(entry, get_warp_index(), kWarpSize, weights, sides);
  } else if (get_warp_index() == 2) {
    mixture.resolve_terms(mixture.get_all_kernels(), entry, mean, rows.width, true, terms);
    const auto result = compute_reference_values(terms, mixture.get_all_kernels(), mixture.is_dot_product, mean);
    if (get_lane_index() == 0) reference = result;
  }
  __syncthreads();

  auto kernel = evaluate_kernels(terms, mixture.get_all_kernels(), mixture.is_dot_product, statistics);
  const PairNormalization<double> normalization(sides);
  const PairNormalization<float> gradient_normalization(sides);
  const int x_count = int(estimator.x.rows);
  double sum = 0;
  tile.for_each_pair([&](int pair, int row, int other, bool is_mirrored) {
    if (!estimator.includes_pair(row, other)) {
      kernel.coefficients[pair] = 0;
      return;
    }
    const float weight = weights[row] * weights[other];
    const float term = (is_mirrored ? 2 : 1) * weight * (kernel.values[pair] - reference.at_mean);
    sum += term * normalization.get_factor(row < x_count, other < x_count);
    kernel.coefficients[pair] *= 2 * weight * gradient_normalization.get_factor(row < x_count, other < x_count);
  });
  sum = reduce_sum(kBlockSize, sum);
  if (threadIdx.x == 0) values[entry] = estimator.finalize_value(sum, sides, reference);
  if (gradients.rows == 0) return;

  const GradientForm form = select_gradient_form(tile, statistics, mixture.is_dot_product);
  store_set_gradient(tile, kernel.coefficients, false, form, rows, rows, panels, gradients.get_batch_entry(entry));
}

}  // namespace

void launch_small_mmd(Index stream, const MmdInputs& inputs, Out value, Out sigmas, Out gradient) {
  const Index row_count = inputs.x.rows + inputs.y.rows, batch_size = inputs.x.batch_size;
  const KernelMixtureOwner<float> mixture(stream, inputs.spec, batch_size, sigmas.data);
  dispatch_register_tile<true>(row_count, row_count, [&](auto tile) {
    launch_kernel(compute_small_mmd_kernel<decltype(tile)>, batch_size, stream, tile, MmdEstimator(inputs),
                  mixture.get(), static_cast<float*>(value.data), gradient);
  });
}

}  // namespace pdavi::cuda
