// Kernel launches, thread indices and scratch memory.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/operations.h"

namespace pdavi::cuda {

constexpr int kWarpSize = 32;
constexpr int kBlockSize = 256;  // threads, in every kernel
constexpr int kWarpsPerBlock = kBlockSize / kWarpSize;

// `min_blocks` must be resident on a multiprocessor, which allows a thread 128 registers for 2, 80 for 3 and 64 for 4.
#define PDAVI_KERNEL(min_blocks) __global__ void __launch_bounds__(kBlockSize, min_blocks)
#define PDAVI_DEVICE __device__ __forceinline__

PDAVI_INLINE Index ceil_div(Index dividend, Index divisor) { return (dividend + divisor - 1) / divisor; }

PDAVI_DEVICE int get_lane_index() { return int(threadIdx.x % kWarpSize); }
PDAVI_DEVICE int get_warp_index() { return int(threadIdx.x / kWarpSize); }
PDAVI_DEVICE Index get_global_warp_index() { return Index(blockIdx.x) * kWarpsPerBlock + get_warp_index(); }
// `group_size` is a power of two.
PDAVI_DEVICE int get_index_in_group(int group_size) { return int(threadIdx.x) & (group_size - 1); }

// A batched launch has `blocks_per_entry` consecutive blocks for each entry. Only the grid's x dimension is used,
// because the other two are limited to 65,535.
struct BatchedBlockIndex {
  unsigned entry, block;

  PDAVI_DEVICE explicit BatchedBlockIndex(Index blocks_per_entry)
      : entry(blockIdx.x / unsigned(blocks_per_entry)), block(blockIdx.x % unsigned(blocks_per_entry)) {}
};

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), Index block_count, Index stream, const Arguments&... arguments) {
  if (block_count == 0) return;
  if (block_count > INT32_MAX) throw std::length_error("the input is too large for one CUDA launch");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(block_count));
  config.blockDim = dim3(kBlockSize);
  config.stream = reinterpret_cast<cudaStream_t>(stream);
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA launch failed: ") + cudaGetErrorString(status));
}

template <class T>
class ScratchBuffer {
 public:
  explicit ScratchBuffer(Index count = 0)
      : memory_(count ? allocate_device_memory(count * Index(sizeof(T))) : nullptr) {}
  T* get() const { return static_cast<T*>(memory_.get()); }

 private:
  std::shared_ptr<void> memory_;
};

}  // namespace pdavi::cuda
