#pragma once

#include <cstdint>

struct __nv_bfloat16 {
  std::uint16_t high_bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {
    const auto bits = __builtin_bit_cast(std::uint32_t, value);
    high_bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
  explicit operator float() const { return __builtin_bit_cast(float, std::uint32_t(high_bits) << 16); }
};
