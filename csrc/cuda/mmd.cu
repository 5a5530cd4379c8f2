// The multi-block MMD and joint MMD with their gradient, for calls whose time is dominated by launches.
//
// The first launch stores the pair statistics (mmd_statistics.h). In the second, one block of each entry computes the
// value and the others compute the gradient, each evaluating the kernels that it needs. More rows are processed one
// band at a time, and a final launch sums the value.
#include "cuda/mmd_statistics.h"
#include "cuda/small_sets.h"

namespace pdavi::cuda {
namespace {

constexpr Index kNoLayer = -1;

// The product over layers of each layer's sum of kernels, for one entry of the batch.
template <class T>
struct JointKernel {
  const LayerArray& layers;
  const MmdWorkspace<T>& workspace;
  bool is_dot_product;
  KernelTerm<T>* terms;

  // Fills `terms`, one layer per warp. The whole block calls this. The result is valid only if `needs_reference`.
  PDAVI_DEVICE ReferenceValues<T> resolve_terms(const KernelMixture<T>& mixture, BatchedBlockIndex index,
                                                bool needs_reference) const {
    __shared__ ReferenceValues<T> warp_products[kWarpsPerBlock];
    ReferenceValues<T> product{1, 1};
    const auto multiply = [&](ReferenceValues<T> factor) {
      product = {product.at_zero * factor.at_zero, product.at_mean * factor.at_mean};
    };
    for (Index layer_index = get_warp_index(); layer_index < layers.size; layer_index += kWarpsPerBlock) {
      const Layer layer = layers[layer_index];
      double mean = 0;
      for (Index term = layer.mean_terms.begin + get_lane_index(); term < layer.mean_terms.end; term += kWarpSize)
        mean += workspace.mean_terms[term];
      mean = reduce_sum(kWarpSize, mean);
      mixture.resolve_terms(layer.kernels, index.entry, mean, layer.columns.size(), index.block == 0, terms);
      if (needs_reference) multiply(compute_reference_values(terms, layer.kernels, is_dot_product, mean));
    }
    if (get_lane_index() == 0) warp_products[get_warp_index()] = product;
    __syncthreads();
    product = {1, 1};
    for (int warp = 0; needs_reference && warp < kWarpsPerBlock; ++warp) multiply(warp_products[warp]);
    return product;
  }

  // Evaluates kRows rows of the band against the row `other`. The layer `differentiated_layer` contributes its
  // gradient coefficient instead of its value.
  template <int kRows>
  PDAVI_DEVICE Vector<T, kRows> evaluate(Index row_in_band, Index other, Index differentiated_layer) const {
    Vector<T, kRows> product;
#pragma unroll
    for (int i = 0; i < kRows; ++i) product[i] = 1;
    for (Index layer_index = 0; layer_index < layers.size; ++layer_index) {
      const Layer layer = layers[layer_index];
      Vector<T, kRows> statistics{};
#pragma unroll 4
      for (Index slice = layer.slices.begin; slice < layer.slices.end; ++slice) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) statistics[i] += workspace.get_statistic(slice, row_in_band + i, other);
      }
      const auto result = evaluate_kernels(terms, layer.kernels, is_dot_product, statistics);
      const bool is_differentiated = differentiated_layer != kNoLayer && layer_index == differentiated_layer;
#pragma unroll
      for (int i = 0; i < kRows; ++i) product[i] *= is_differentiated ? result.coefficients[i] : result.values[i];
    }
    return product;
  }
};

// Returns the part that block `block` of `block_count` has of the weighted sum of `kernel` - `shift`, over the pairs
// whose lower index is in `band`. A warp processes kSumRows rows at a time.
template <class T>
PDAVI_DEVICE double sum_pairs(const MmdEstimator& estimator, const JointKernel<T>& kernel, T shift, Range band,
                              Index block, Index block_count) {
  constexpr int kRows = kSumRows<T>;
  const Index x_count = estimator.x.rows, row_count = x_count + estimator.y.rows;
  const PairNormalization<double> normalization(kernel.workspace.sides);
  double total = 0;
  for (Index first_row = band.begin + (block * kWarpsPerBlock + get_warp_index()) * kRows; first_row < band.end;
       first_row += block_count * kWarpsPerBlock * kRows) {
    T weights[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      weights[i] = first_row + i < row_count ? kernel.workspace.weights[first_row + i] : 0;
    const int x_rows = int(formulas::clamp_min<Index>(formulas::clamp_max<Index>(x_count - first_row, kRows), 0));
    for (Index other = first_row + get_lane_index(); other < row_count; other += kWarpSize) {
      const T other_weight = kernel.workspace.weights[other];
      const auto values = kernel.template evaluate<kRows>(first_row - band.begin, other, kNoLayer);
      const int diagonal = int(formulas::clamp_max<Index>(other - first_row, kRows));
      const auto sum_terms = [&](auto zero) {
        auto x_sum = zero, y_sum = zero;
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          // A pair above the diagonal also counts for its transpose.
          const bool is_included = i <= diagonal && estimator.includes_pair(i, diagonal);
          const T term = is_included ? (i < diagonal ? 2 : 1) * weights[i] * (values[i] - shift) : 0;
          x_sum += i < x_rows ? term : 0;
          y_sum += i < x_rows ? 0 : term;
        }
        return x_sum * normalization.get_factor(true, other < x_count) + y_sum * normalization.within_y;
      };
      // A kernel of dot products can far exceed its reference values, so a float32 sum would exceed the noise floor.
      total += other_weight * (kernel.is_dot_product ? sum_terms(0.0) : sum_terms(T(0)));
    }
  }
  return reduce_sum(kBlockSize, total);
}

// Stores kGradientRows rows and one stripe of the gradient, whose coefficients are twice the pair weights times the
// kernel's coefficients.
template <class Element, class T>
PDAVI_DEVICE void store_gradient(const MmdEstimator& estimator, const ConcatenatedRows<Element>& rows,
                                 const JointKernel<T>& kernel, Range band, Index block, T* gradient) {
  const Index blocks_per_stripe = ceil_div(band.size(), kGradientRows), stripe = block / blocks_per_stripe;
  const Index first_row = band.begin + block % blocks_per_stripe * kGradientRows;
  Index layer_index = 0;
  while (stripe >= kernel.layers[layer_index].stripes.end) ++layer_index;
  const Layer layer = kernel.layers[layer_index];
  const Range columns{layer.columns.begin + (stripe - layer.stripes.begin) * kBlockSize, layer.columns.end};
  const auto get_coefficients = [&](Index other) {
    const PairNormalization<T> normalization(kernel.workspace.sides);
    const T other_weight = kernel.workspace.weights[other];
    auto coefficients = kernel.template evaluate<kGradientRows>(first_row - band.begin, other, layer_index);
#pragma unroll
    for (int i = 0; i < kGradientRows; ++i) {
      const Index row = first_row + i;
      const T weight = row < rows.size() ? kernel.workspace.weights[row] : 0;
      const T pair_weight = weight * other_weight * normalization.get_factor(row < rows.x.rows, other < rows.x.rows);
      coefficients[i] = estimator.includes_pair(row, other) ? coefficients[i] * pair_weight : 0;
    }
    return coefficients;
  };
  accumulate_gradient(rows, first_row, rows, columns, kernel.is_dot_product, get_coefficients,
                      [&](Index row, Index column, T sum) { gradient[row * rows.x.columns + column] = 2 * sum; });
}

// An entry's summing blocks precede its gradient blocks, because they run longer.
struct EvaluationGrid {
  Index summing_blocks, blocks_per_entry;
  Index first_partial_sum;  // this band's, or -1 if the only summing block stores the final value
};

template <class Element, class T = Accumulator<Element>>
PDAVI_KERNEL(sizeof(T) == 8 ? 1 : 2)
evaluate_band_kernel(MmdEstimator estimator, const __grid_constant__ LayerArray layers,
                     const __grid_constant__ KernelMixture<T> mixture, Range band, EvaluationGrid grid,
                     MmdWorkspace<T> workspaces, T* values, T* gradients) {
  const BatchedBlockIndex index(grid.blocks_per_entry);
  const MmdWorkspace<T> workspace = workspaces.get_batch_entry(index.entry);
  const JointKernel<T> kernel{layers, workspace, mixture.is_dot_product, mixture.get_block_terms()};
  const bool is_summing_block = index.block < grid.summing_blocks;
  const ReferenceValues<T> reference = kernel.resolve_terms(mixture, index, is_summing_block);
  if (!is_summing_block) {
    const Matrix x = estimator.x.get_batch_entry(index.entry), y = estimator.y.get_batch_entry(index.entry);
    const ConcatenatedRows<Element> rows{x, y};
    return store_gradient(estimator, rows, kernel, band, index.block - grid.summing_blocks,
                          gradients + index.entry * rows.size() * x.columns);
  }
  const double sum = sum_pairs(estimator, kernel, reference.at_mean, band, index.block, grid.summing_blocks);
  if (threadIdx.x > 0) return;
  if (grid.first_partial_sum < 0) {
    values[index.entry] = estimator.finalize_value(sum, workspace.sides, reference);
  } else {
    workspace.partial_sums[grid.first_partial_sum + index.block] = sum;
    if (index.block == 0) *workspace.reference = reference;
  }
}

// One block per entry.
template <class T>
PDAVI_KERNEL(2)
finalize_values_kernel(MmdEstimator estimator, MmdWorkspace<T> workspaces, Index partial_sum_count, T* values) {
  const MmdWorkspace<T> workspace = workspaces.get_batch_entry(blockIdx.x);
  double sum = 0;
  for (Index index = threadIdx.x; index < partial_sum_count; index += kBlockSize) sum += workspace.partial_sums[index];
  sum = reduce_sum(kBlockSize, sum);
  if (threadIdx.x == 0) values[blockIdx.x] = estimator.finalize_value(sum, workspace.sides, *workspace.reference);
}

}  // namespace

void mmd(Index stream, const MmdInputs& inputs, Out value, Out sigmas, Out gradient) {
  const Index row_count = inputs.x.rows + inputs.y.rows, batch_size = inputs.x.batch_size;
  if (inputs.widths.size() == 1 && is_small_set_batch(inputs.x, row_count, row_count, inputs.spec.kinds))
    return launch_small_mmd(stream, inputs, value, sigmas, gradient);
  dispatch_element_type(inputs.x, [&](auto zero) {
    using Element = decltype(zero);
    using T = Accumulator<Element>;
    const MmdEstimator estimator(inputs);
    const MmdPlan<T> plan(inputs);
    const Index band_rows = plan.workspace.band_rows, partial_sum_count = plan.band_count * plan.summing_blocks;
    LayerArray layers{};
    const auto overflow_layers = layers.assign(stream, plan.layers);
    const KernelMixtureOwner<T> mixture(stream, inputs.spec, batch_size * plan.count_evaluation_blocks(band_rows),
                                        sigmas.data);
    T* values = static_cast<T*>(value.data);
    for (Index index = 0; index < plan.band_count; ++index) {
      const Range band{index * band_rows, std::min((index + 1) * band_rows, row_count)};
      const EvaluationGrid grid{plan.summing_blocks, plan.count_evaluation_blocks(band.size()),
                                partial_sum_count > 1 ? index * plan.summing_blocks : -1};
      launch_statistics<Element>(stream, estimator, plan, layers, mixture.get().is_dot_product, band);
      launch_kernel(evaluate_band_kernel<Element>, batch_size * grid.blocks_per_entry, stream, estimator, layers,
                    mixture.get(), band, grid, plan.workspace, values, static_cast<T*>(gradient.data));
    }
    if (partial_sum_count > 1)
      launch_kernel(finalize_values_kernel<T>, batch_size, stream, estimator, plan.workspace, partial_sum_count,
                    values);
  });
}

}  // namespace pdavi::cuda
