// Bounds below which a result is rounding error.
#pragma once

#include <cfloat>

#include "formulas/constants.h"

namespace pdavi::formulas {

// A biased MMD below this is returned as 0. See `compute_mmd_noise_floor` in protocol/pairwise.py.
PDAVI_INLINE double compute_mmd_noise_floor(double magnitude, double square_sum, double epsilon) {
  return 4 * magnitude * (epsilon * square_sum + DBL_EPSILON);
}

}  // namespace pdavi::formulas
