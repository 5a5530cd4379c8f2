// The elementary functions that the templates in formulas/ require.
#pragma once

#include <cmath>

#include "views.h"

namespace pdavi::cuda {

// In float32 on a GPU the function is `instruction` of the special-function unit: within 2 ulp, or 2^-22 for a
// logarithm near 0. Otherwise it is `expression`.
#ifdef __CUDA_ARCH__
#define PDAVI_SPECIAL_FUNCTION(name, instruction, expression)            \
  template <class T>                                                     \
  static PDAVI_INLINE T name(T x) {                                      \
    if constexpr (sizeof(T) == 4) asm(instruction " %0, %0;" : "+f"(x)); \
    else x = expression;                                                 \
    return x;                                                            \
  }
#else
#define PDAVI_SPECIAL_FUNCTION(name, instruction, expression) \
  template <class T>                                          \
  static PDAVI_INLINE T name(T x) {                           \
    return expression;                                        \
  }
#endif

struct Math {
  PDAVI_SPECIAL_FUNCTION(exp2, "ex2.approx.ftz.f32", std::exp2(x))
  PDAVI_SPECIAL_FUNCTION(log2, "lg2.approx.ftz.f32", std::log2(x))
  PDAVI_SPECIAL_FUNCTION(rsqrt, "rsqrt.approx.ftz.f32", 1 / std::sqrt(x))
  PDAVI_SPECIAL_FUNCTION(reciprocal, "rcp.approx.ftz.f32", 1 / x)
  // Without flush-to-zero, because the squared distance between near duplicates can be subnormal.
  PDAVI_SPECIAL_FUNCTION(sqrt, "sqrt.approx.f32", std::sqrt(x))

  // The library function, because the special-function unit has no relative accuracy for a probability near 1.
  template <class T>
  static PDAVI_INLINE T log(T x) {
    return std::log(x);
  }

  template <class T>
  static PDAVI_INLINE T constant(double value) {
    return T(value);
  }
};

#undef PDAVI_SPECIAL_FUNCTION

}  // namespace pdavi::cuda
