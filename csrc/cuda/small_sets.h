// The route for large batches of small sets, in which one block computes one entry in one launch.
#pragma once

#include "cuda/kernel_mixture.h"

namespace pdavi::cuda {

constexpr int kMaxSetRows = 64;
constexpr int kMaxSetWidth = 1 << 24;  // so that an offset within a set fits in an int
// Smaller batches leave most multiprocessors idle on this route, and take the multi-block kernels.
constexpr Index kMinSmallSetBatchSize = 16;

// Each entry of the batch `x` has `row_count` × `other_count` pairs. float64 would not fit in shared memory.
inline bool is_small_set_batch(In x, Index row_count, Index other_count, const KernelKinds& kinds) {
  return x.batch_size >= kMinSmallSetBatchSize && x.dtype != DType::float64 && kinds.size() <= kMaxInlineKernels &&
         std::min(row_count, other_count) > 0 && std::max(row_count, other_count) <= kMaxSetRows &&
         x.columns <= kMaxSetWidth;
}

void launch_small_kernel_matrix(Index stream, In x, In y, const KernelSpec& spec, Out kernel, Out sigmas);
void launch_small_kernel_matrix_backward(Index stream, In grad, In x, In y, const KernelSpec& spec, Out grad_x,
                                         Out grad_y);
// For one layer.
void launch_small_mmd(Index stream, const MmdInputs& inputs, Out value, Out sigmas, Out gradient);

}  // namespace pdavi::cuda
