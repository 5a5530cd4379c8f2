// Cross-entropy plus entropy for one row, in terms of z = logits - max.
#pragma once

#include "formulas/constants.h"

namespace pdavi::formulas {

// exp z is 0 in every dtype below this. Clamping z to it avoids 0 · -inf in the entropy.
constexpr double kMinShiftedLogit = -1000;

template <class T, class V>
PDAVI_INLINE V clamp_shifted_logit(V shifted) {
  return clamp_min(shifted, V{} + T(kMinShiftedLogit));
}

PDAVI_INLINE double compute_loss_divisor(Reduction reduction, Index row_count, double target_weight_sum) {
  if (reduction == Reduction::weighted_mean) return target_weight_sum == 0 ? 1 : target_weight_sum;
  return reduction == Reduction::mean && row_count != 0 ? double(row_count) : 1;
}

template <class T>
struct SoftmaxStatistics {
  T peak;
  T remainder_sum;  // Σ exp z - 1, summed without the 1 so that a confident row does not cancel
  T mean_shifted;   // Σ p z
};

// A row's loss is  target · -log p_target  +  smoothing · Σ w_c · -log p_c  +  entropy · H.  Ignored rows have only H.
template <class T>
struct RowWeights {
  T target, smoothing, entropy;
  bool is_excluded;  // ignored and without an entropy term, so even an infinite or NaN logit has no effect
};

template <class T>
PDAVI_INLINE RowWeights<T> compute_row_weights(bool is_ignored, T sample_weight, T target_class_weight,
                                               T entropy_weight, T label_smoothing, Index class_count) {
  if (is_ignored) return {sample_weight * 0, 0, entropy_weight, entropy_weight == 0};
  return {sample_weight * (1 - label_smoothing) * target_class_weight, sample_weight * label_smoothing / T(class_count),
          entropy_weight, false};
}

// `log_sum` is ln(1 + remainder_sum), `class_weight_sum` Σ w_c and `weighted_shifted` Σ w_c z_c, or 0 without
// smoothing.
template <class T>
PDAVI_INLINE T compute_row_loss(const SoftmaxStatistics<T>& row, T log_sum, const RowWeights<T>& weights,
                                T shifted_target, T class_weight_sum, T weighted_shifted) {
  if (weights.is_excluded) return 0;
  return weights.target * (log_sum - shifted_target) +
         weights.smoothing * (class_weight_sum * log_sum - weighted_shifted) +
         weights.entropy * (log_sum - row.mean_shifted);
}

// The gradient of one row's loss times `upstream`.
template <class T>
struct RowGradient {
  T mean_shifted, target_coefficient, smoothing_coefficient, entropy_coefficient, softmax_coefficient, peak_complement;
  bool is_excluded;

  PDAVI_INLINE RowGradient(const SoftmaxStatistics<T>& row, const RowWeights<T>& weights, T class_weight_sum,
                           T upstream) {
    is_excluded = weights.is_excluded;
    const T inverse_sum = is_excluded ? 0 : 1 / (1 + row.remainder_sum);
    mean_shifted = is_excluded ? 0 : row.mean_shifted;
    target_coefficient = upstream * weights.target;
    smoothing_coefficient = upstream * weights.smoothing;
    entropy_coefficient = upstream * weights.entropy * inverse_sum;
    softmax_coefficient = (target_coefficient + smoothing_coefficient * class_weight_sum) * inverse_sum;
    peak_complement = row.remainder_sum * inverse_sum;
    peak_smoothing_term = smoothing_coefficient * class_weight_sum * inverse_sum;
  }

  // For a class that is not the target, before smoothing's `- smoothing_coefficient · w_c`; from clamped z and exp z.
  template <class V>
  PDAVI_INLINE V compute_class_gradient(V clamped, V weight) const {
    return weight * (softmax_coefficient - entropy_coefficient * (clamped - mean_shifted));
  }

  template <class Math, class V>
  PDAVI_INLINE V compute_class_gradient(V shifted) const {
    // This clamp also replaces a NaN, for an excluded row. In any other row the coefficients propagate it.
    const V clamped = clamp_min(V{} + T(kMinShiftedLogit), shifted);
    return compute_class_gradient(clamped, Math::exp2(clamped * T(kLog2E)));
  }

  // For the target, from the result of `compute_class_gradient`. At the peak p - 1 cancels, so it is computed from
  // `remainder_sum`.
  PDAVI_INLINE T compute_target_gradient(T class_gradient, T shifted, T class_weight) const {
    if (shifted != 0) return class_gradient - target_coefficient;
    return peak_smoothing_term - smoothing_coefficient * class_weight + entropy_coefficient * mean_shifted -
           target_coefficient * peak_complement;
  }

 private:
  T peak_smoothing_term;
};

}  // namespace pdavi::formulas
