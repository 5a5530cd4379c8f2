// When a float32 computation has cancelled, and is repeated in float64.
#pragma once

#include "cpu/pairwise/close_pairs.h"
#include "cpu/pairwise/joint_kernel.h"

namespace pdavi::PDAVI_ISA {

// A float result below this fraction of its terms' magnitude has fewer than five significant digits.
constexpr double kCancellationRatio = 0.02;

// Calls `body(0.0f)`, and `body(0.0)` if that returns false. For a float64 `x` it calls only the latter.
template <class Body>
void run_with_double_fallback(In x, Body body) {
  if (x.dtype == DType::float64 || !body(0.0f)) body(0.0);
}

// Whether a quadratic form of the kernel, with weights whose squares sum to `square_sum`, needs float64. The error
// bounds of half dtypes need it only for a kernel of dot products.
template <class T>
bool has_cancelled(const JointKernel<T>& kernel, double value, double square_sum, bool biased) {
  if (kernel.layers[0].rows.inputs.x.dtype != DType::float32 && !kernel.is_dot_product()) return false;
  const double magnitude = std::max(kernel.error_scale, biased ? std::abs(kernel.zero_value) : 0);
  return std::abs(value) < kCancellationRatio * square_sum * magnitude;
}

// Whether T is float and the kernel varies so little among the pairs that any centred sum of it cancels. This is known
// before the first tile, so a forward and a backward call agree on it.
template <class T>
bool is_nearly_constant(const JointKernel<T>& kernel) {
  return std::is_same_v<T, float> &&
         std::abs(kernel.diagonal_value - kernel.typical_value) < kCancellationRatio * std::abs(kernel.typical_value);
}

// Whether T is float and a few outliers determine the mean squared distance of a radial kernel of one layer. The kernel
// is then nearly constant among the other rows. A forward and a backward call agree on this too.
template <class T>
bool is_dominated_by_outliers(const JointKernel<T>& kernel, Scratch& scratch) {
  if (!std::is_same_v<T, float> || kernel.is_dot_product()) return false;
  const KernelLayer<T>& layer = kernel.layers[0];
  const auto get_threshold = [&](Index, Index) { return layer.mean_squared_distance / 20; };
  return sample_pair_fraction(layer.rows, kernel.domain, 32, scratch.allocate<T>(2 * layer.rows.width), get_threshold) >
         0.7;
}

}  // namespace pdavi::PDAVI_ISA
