// Non-temporal stores, which write full cache lines to memory without loading them first.
#pragma once

#include "cpu/rows.h"

namespace pdavi::PDAVI_ISA {

#ifdef __AVX2__
constexpr bool kCanStream = true;
PDAVI_INLINE void stream_eight_floats(const float* source, float* destination) {
  _mm256_stream_ps(destination, _mm256_loadu_ps(source));
}
// Orders the calling thread's non-temporal stores before its later stores.
inline void fence_streamed_stores() { _mm_sfence(); }
#else
constexpr bool kCanStream = false;
PDAVI_INLINE void stream_eight_floats(const float* source, float* destination) { std::copy_n(source, 8, destination); }
inline void fence_streamed_stores() {}
#endif

// Copies `count` floats. The partial cache lines at either end take ordinary stores.
inline void stream_floats(const float* source, Index count, float* destination) {
  constexpr Index kLineFloats = 64 / sizeof(float);
  const Index begin = std::min<Index>(-reinterpret_cast<std::uintptr_t>(destination) % 64 / sizeof(float), count);
  const Index end = begin + (count - begin) / kLineFloats * kLineFloats;
  convert_values(source, begin, destination);
  for (Index i = begin; i < end; i += 8) stream_eight_floats(source + i, destination + i);
  convert_values(source + end, count - end, destination + end);
}

}  // namespace pdavi::PDAVI_ISA
