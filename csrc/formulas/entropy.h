// The entropy of probabilities, -Σ p ln p. T is V's element type, and `Math` also supplies the natural `log`.
#pragma once

#include <cfloat>
#include <cmath>

#include "formulas/constants.h"

namespace pdavi::formulas {

// A probability with a finite logarithm: at least the smallest normal number, or NaN if it is negative.
template <class T, class V>
PDAVI_INLINE V clamp_probability(V p) {
  return p < 0 ? V{} + T(NAN) : clamp_min(p, V{} + T(sizeof(T) == 8 ? DBL_MIN : FLT_MIN));
}

template <class Math, class T, class V>
PDAVI_INLINE V compute_entropy_term(V p) {
  return -p * Math::log(clamp_probability<T>(p));
}

template <class Math, class T, class V>
PDAVI_INLINE V compute_entropy_gradient(V p, V upstream) {
  return -upstream * (1 + Math::log(clamp_probability<T>(p)));
}

}  // namespace pdavi::formulas
