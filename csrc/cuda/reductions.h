// Reductions over a group of consecutive threads. Their order is fixed, and every thread gets a bitwise equal result.
#pragma once

#include "cuda/launch.h"

namespace pdavi::cuda {

// If `group_size` is a power of two up to kWarpSize the whole warp must call this, and if kBlockSize the whole block.
template <class T, class Combine>
PDAVI_DEVICE T reduce_group(int group_size, T value, Combine combine) {
#pragma unroll
  for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2)
    if (lane_mask < group_size) value = combine(value, __shfl_xor_sync(0xffffffffu, value, lane_mask));
  if (group_size <= kWarpSize) return value;
  __shared__ T warp_results[kWarpsPerBlock];
  __syncthreads();  // the previous reduction has been read
  if (get_lane_index() == 0) warp_results[get_warp_index()] = value;
  __syncthreads();
  value = warp_results[0];
#pragma unroll
  for (int warp = 1; warp < kWarpsPerBlock; ++warp) value = combine(value, warp_results[warp]);
  return value;
}

template <class T>
PDAVI_DEVICE T reduce_sum(int group_size, T value) {
  return reduce_group(group_size, value, [](T a, T b) { return a + b; });
}

// Ignores NaN.
template <class T>
PDAVI_DEVICE T reduce_max(int group_size, T value) {
  return reduce_group(group_size, value, [](T a, T b) { return fmax(a, b); });
}

// Ignores NaN.
template <class T>
PDAVI_DEVICE T reduce_min(int group_size, T value) {
  return -reduce_max(group_size, -value);
}

}  // namespace pdavi::cuda
