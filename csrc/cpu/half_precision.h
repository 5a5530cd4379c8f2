// bfloat16 and float16 to and from float, a vector at a time. Both round to nearest even.
#pragma once

#include "cpu/simd.h"

namespace pdavi::PDAVI_ISA {

using Words = Vec<std::uint32_t>;  // a half's bits in the low 16 of each lane

struct BFloat16 {
  std::uint16_t bits;

  static PDAVI_INLINE Vec<float> widen(Words half) { return Vec<float>(half << 16); }
  static PDAVI_INLINE Words narrow(Vec<float> value) {
    const Words bits = Words(value);
    return value != value ? Words{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;
  std::uint16_t bits;

  static PDAVI_INLINE Vec<float> widen(Words half) {
    const auto magnitude = Vec<std::int32_t>(half & 0x7fff);
    const Words normal = Words(magnitude << 13) + kRebias;
    const Words subnormal = Words(__builtin_convertvector(magnitude, Vec<float>) * 0x1p-24f);
    return Vec<float>((half & 0x8000) << 16 | (magnitude < 0x400    ? subnormal
                                               : magnitude < 0x7c00 ? normal
                                                                    : normal + kRebias));
  }
  static PDAVI_INLINE Words narrow(Vec<float> value) {
    const Words bits = Words(value), magnitude = bits & 0x7fffffff, infinity = Words{} + 0x7c00;
    const Words normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Words subnormal = Words(Vec<float>(magnitude) + 0.5f) - 0x3f000000;  // 0.5f's ulp is the smallest half
    const Words finite = magnitude < kRebias + (1 << 23) ? subnormal : normal < infinity ? normal : infinity;
    return (bits >> 16 & 0x8000) | (magnitude > 0x7f800000 ? infinity + 0x200 : finite);
  }
};

typedef std::uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));

// The first `count` halves at `source`, where `count` is at most the vector length.
template <class Half>
PDAVI_INLINE Vec<float> load_halves(const Half* source, int count) {
#ifdef __AVX512F__
  return Half::widen(Words(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1u << count) - 1, source))));
#else
  Halves halves{};
  if (count == kLanes<float>) std::memcpy(&halves, source, sizeof halves);
  else PDAVI_UNROLL
    for (int lane = 0; lane < kLanes<float> - 1; ++lane)
      if (lane < count) halves[lane] = source[lane].bits;
  return Half::widen(__builtin_convertvector(halves, Words));
#endif
}

template <class Half>
PDAVI_INLINE void store_halves(Half* destination, int count, Vec<float> value) {
  const Halves halves = __builtin_convertvector(Half::narrow(value), Halves);
#ifdef __AVX512F__
  _mm256_mask_storeu_epi16(destination, (1u << count) - 1, __m256i(halves));
#else
  if (count == kLanes<float>) std::memcpy(destination, &halves, sizeof halves);
  else PDAVI_UNROLL
    for (int lane = 0; lane < kLanes<float> - 1; ++lane)
      if (lane < count) destination[lane].bits = halves[lane];
#endif
}

}  // namespace pdavi::PDAVI_ISA
