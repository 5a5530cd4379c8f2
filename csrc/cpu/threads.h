// Parallel loops on OpenMP, whose threads torch shares. Results depend on the requested thread count, never on timing.
#pragma once

#include <atomic>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "cpu/simd.h"
#include "cpu/team.h"

namespace pdavi::PDAVI_ISA {

// Treats subnormals as zero within its scope. Peaked softmaxes produce many, and x86 cores take a slow path for each.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() {
    if (~saved_ & kFlushBits) _mm_setcsr(saved_ | kFlushBits);
  }
  ~FlushSubnormals() {
    if (~saved_ & kFlushBits) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kFlushBits = 0x8040;  // flush-to-zero and denormals-are-zero
  unsigned saved_ = _mm_getcsr();
#endif
};

// How many of `max_threads` threads should share about `cycles` of work.
inline int choose_thread_count(Index max_threads, double cycles) {
  constexpr double kMinCycles = 140e3;       // below this, moving the data between cores costs more than it saves
  constexpr double kCyclesPerThread = 25e3;  // above it the whole team has started, so even a small partition is a gain
  return cycles < kMinCycles ? 1 : int(std::clamp(cycles / kCyclesPerThread, 1.0, double(max_threads)));
}

// Calls `body(worker)` once for each worker below `thread_count`. It must not throw.
// It starts torch's whole team, or none: GCC's OpenMP terminates the threads that a smaller team excludes, and torch's
// next operation would have to create them again.
template <class Body>
void run_on_threads(int thread_count, Body body) {
  // Not inlined, or the compiler could move arithmetic across the change of mode.
  const auto run_worker = [&](int worker) __attribute__((noinline)) { body(worker); };
  if (thread_count == 1) {  // also keeps a forked process, whose OpenMP pool is invalid, out of the runtime
    [[maybe_unused]] const FlushSubnormals mode;
    return run_worker(0);
  }
#pragma omp parallel for num_threads(std::max(thread_count, team_size)) schedule(static, 1)
  for (int worker = 0; worker < thread_count; ++worker) {
    [[maybe_unused]] const FlushSubnormals mode;
    run_worker(worker);
  }
}

// Calls `body(worker, begin, end)` for each worker's equal partition of [0, count), split at multiples of `step`.
template <class Body>
void for_each_partition(int thread_count, Index count, Index step, Body body) {
  const Index step_count = divide_up(count, step);
  run_on_threads(thread_count, [&](int worker) {
    body(worker, std::min(count, step_count * worker / thread_count * step),
         std::min(count, step_count * (worker + 1) / thread_count * step));
  });
}

}  // namespace pdavi::PDAVI_ISA
