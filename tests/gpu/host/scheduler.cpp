// Runs a launch on one core: one block at a time, with one fiber per thread.
//
// The schedule is as adversarial as CUDA allows. A thread runs until it must wait, a warp runs to the next block
// barrier before another starts, and odd blocks run their warps and lanes in reverse. So code that lacks a barrier
// reads stale data here, and a barrier or shuffle that some thread skips fails the launch.
#undef _FORTIFY_SOURCE  // whose longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>

#include <mutex>

#include "cuda_runtime.h"

namespace {

constexpr int kWarpSize = 32, kMaxThreads = 256;

enum class FiberState { at_shuffle, at_barrier, finished };

struct Fiber {
  jmp_buf jump_buffer;
  bool created;
  FiberState state;
  std::uint64_t sent, received;
  int source_lane;
  alignas(16) char stack[1 << 16];
};

Fiber fibers[kMaxThreads];
jmp_buf scheduler;
const std::function<void()>* body;

void yield_fiber(FiberState state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.jump_buffer)) _longjmp(scheduler, 1);
}

void run_fiber() {
  for (;;) (*body)(), yield_fiber(FiberState::finished);
}

// ucontext only creates the fibers: its switches make a system call each.
__attribute__((noinline)) void resume_fiber(int thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[thread];
  if (fiber.created) _longjmp(fiber.jump_buffer, 1);
  fiber.created = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
}

bool have_same_state(const Fiber* first, int count) {
  for (const Fiber* fiber = first; fiber < first + count; ++fiber)
    if (fiber->state != first->state) return false;
  return true;
}

bool run_warp(int first, bool reversed) {
  Fiber* lanes = fibers + first;
  do {
    for (int lane = 0; lane < kWarpSize; ++lane) resume_fiber(first + (reversed ? kWarpSize - 1 - lane : lane));
    if (!have_same_state(lanes, kWarpSize)) return false;
    for (int lane = 0; lane < kWarpSize; ++lane) lanes[lane].received = lanes[lanes[lane].source_lane].sent;
  } while (lanes->state == FiberState::at_shuffle);
  return true;
}

bool run_block(int threads, bool reversed) {
  do {
    for (int first = 0; first < threads; first += kWarpSize)
      if (!run_warp(reversed ? threads - kWarpSize - first : first, reversed)) return false;
    if (!have_same_state(fibers, threads)) return false;
  } while (fibers->state == FiberState::at_barrier);
  return true;
}

}  // namespace

// For tests to read, through ctypes.
__attribute__((visibility("default"))) int launch_count;

void __syncthreads() { yield_fiber(FiberState::at_barrier); }

std::uint64_t host::exchange_lanes(std::uint64_t bits, int lane_mask) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.sent = bits;
  fiber.source_lane = threadIdx.x % kWarpSize ^ lane_mask;
  yield_fiber(FiberState::at_shuffle);
  return fiber.received;
}

cudaError_t host::run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  static std::mutex launch_mutex;
  const std::lock_guard<std::mutex> lock(launch_mutex);
  ++launch_count;
  body = &thread;
  gridDim = config.gridDim;
  for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {  // last to first, since a kernel may assume no order
    if (run_block(config.blockDim.x, blockIdx.x % 2)) continue;
    for (Fiber& fiber : fibers) fiber.created = false;
    return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}
