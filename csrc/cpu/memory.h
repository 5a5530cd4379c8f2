// Working memory, and advice on outputs. On a CPU, touching fresh pages costs more than most kernels' arithmetic.
#pragma once

#include <cstddef>
#include <memory>

#include "views.h"

namespace pdavi {

// Uninitialised, cache-line-aligned arrays that are valid until the Scratch is destroyed. The calling thread caches up
// to 64 MiB of them for its next call. A thread has one Scratch at a time, and only that thread may allocate from it.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch();

  template <class T>
  T* allocate(Index count) {
    return static_cast<T*>(allocate_bytes(std::size_t(count) * sizeof(T)));
  }

  template <class T>
  T* allocate_zeros(Index count) {
    T* data = allocate<T>(count);
    std::uninitialized_value_construct_n(data, count);
    return data;
  }

 private:
  void* allocate_bytes(std::size_t bytes);
  std::size_t block_count_ = 0;
};

// An array for each thread or part of a loop, no two sharing a cache line.
template <class T>
class PerWorker {
 public:
  PerWorker(Scratch& scratch, int worker_count, Index count)
      : stride_(sizeof(T) % 64 ? (count + 31) / 32 * 32 : count), data_(scratch.allocate<T>(worker_count * stride_)) {}
  PDAVI_INLINE T* operator[](int worker) const { return data_ + worker * stride_; }

 private:
  Index stride_;
  T* data_;
};

// Requests huge pages for a large output that has not been written yet.
void advise_huge_pages(const Matrix& output);

}  // namespace pdavi
