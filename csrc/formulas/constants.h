// The formulas in this directory are templated on the number type V: a scalar on a GPU, a SIMD vector on a CPU.
// `Math` supplies its elementary functions. Base 2 is what both kinds of hardware compute.
#pragma once

#include "views.h"

namespace pdavi::formulas {

constexpr double kLn2 = 0.693147180559945309417;
constexpr double kLog2E = 1.442695040888963407360;

// Unlike fmax and fmin, these propagate a NaN `value`. A NaN `bound` is ignored.
template <class V>
PDAVI_INLINE V clamp_min(V value, V bound) {
  return bound > value ? bound : value;
}

template <class V>
PDAVI_INLINE V clamp_max(V value, V bound) {
  return bound < value ? bound : value;
}

}  // namespace pdavi::formulas
