// Jensen-Shannon divergence. With M(p, q) = Σ (p + q) log2(p + q):
//   JS = ln 2 / 2 · (M(p, p) / 2 + M(q, q) / 2 - M(p, q)),   ∂JS/∂p = ln 2 / 2 · (log2(p + p) - log2(p + q)).
// Between similar rows both are small differences. They do not cancel if they are computed column by column, with p and
// q scaled so that the dominant logarithms are near 0. Probabilities are clamped to the smallest normal number first,
// so every logarithm is finite.
#pragma once

#include "formulas/constants.h"

namespace pdavi::formulas {

template <class Math, class V>
PDAVI_INLINE V compute_mixture_log(V p, V q) {
  return Math::log2(p + q);
}

template <class Math, class V>
PDAVI_INLINE V compute_mixture_term(V p, V q) {
  return (p + q) * compute_mixture_log<Math>(p, q);
}

// From Σ p log2(2p / (p + q)) + q log2(2q / (p + q)). T is V's element type.
template <class T, class V>
PDAVI_INLINE V compute_js_divergence(V bits) {
  return clamp_max(clamp_min(T(kLn2 / 2) * bits, V{}), V{} + T(kLn2));
}

// From Σ g and Σ g log2(p + q) over the rows q that p was compared with, g being the upstream gradient.
template <class Math, class T, class V>
PDAVI_INLINE V compute_js_gradient(V p, T upstream_sum, V weighted_logs) {
  return T(kLn2 / 2) * (upstream_sum * compute_mixture_log<Math>(p, p) - weighted_logs);
}

// A class's softmax weight relative to the nearest class's is 2^(rate · (nearest JS - its JS)).
PDAVI_INLINE double compute_similarity_rate(double temperature) { return kLog2E / (kLn2 * temperature); }

}  // namespace pdavi::formulas
