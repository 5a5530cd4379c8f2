// Emulates CUDA so that a C++ compiler can run the kernel sources. See scheduler.cpp.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define CUDART_VERSION 0
#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
inline dim3 threadIdx, blockIdx, gridDim;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace host {
cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread_body);
std::uint64_t exchange_lanes(std::uint64_t bits, int lane_mask);
}  // namespace host

void __syncthreads();

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  if (mask != 0xffffffffu) __builtin_trap();  // only whole warps are modelled
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = host::exchange_lanes(bits, lane_mask);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... values) {
  const std::tuple<Parameters...> arguments(values...);
  return host::run_grid(*config, [&] { std::apply(kernel, arguments); });
}

inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "a barrier or shuffle was not reached by all its threads"; }
