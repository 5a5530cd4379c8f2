// The kernel families. Each is f(t), where t is a rate times one statistic of a pair of rows.
// A new family is one struct here and its entry in KernelFormulas; no traversal names a family.
#pragma once

#include <cmath>
#include <stdexcept>
#include <string>

#include "formulas/constants.h"

namespace pdavi::formulas {

// With `distance` the derivative by a row is f′(t) · rate / distance times the difference, and 0 between equal rows.
enum class PairStatistic { squared_distance, distance, dot_product };

template <class V>
struct ValueAndDerivative {
  V value, derivative;  // f(t) and f′(t)
};

// f(t) = 2^-t, so that f(2t) is the square of f(t).
struct Exponential {
  static constexpr bool kIsExponential = true;
  static constexpr bool kHasBandwidth = true;

  template <class Math, class V>
  static PDAVI_INLINE ValueAndDerivative<V> compute_value_and_derivative(V t) {
    const V value = Math::exp2(-t);
    return {value, value * Math::template constant<V>(-kLn2)};
  }
};

struct Gaussian : Exponential {
  static constexpr const char* kName = "gaussian";
  static constexpr PairStatistic kStatistic = PairStatistic::squared_distance;
  static constexpr double kRateFactor = 0.5 * kLog2E;
};

struct Laplace : Exponential {
  static constexpr const char* kName = "laplace";
  static constexpr PairStatistic kStatistic = PairStatistic::distance;
  static constexpr double kRateFactor = kLog2E;
};

struct Algebraic {
  static constexpr bool kIsExponential = false;
  static constexpr bool kHasBandwidth = true;
  static constexpr double kRateFactor = 1;
};

struct InverseMultiquadric : Algebraic {
  static constexpr const char* kName = "imq";
  static constexpr PairStatistic kStatistic = PairStatistic::squared_distance;

  template <class Math, class V>
  static PDAVI_INLINE ValueAndDerivative<V> compute_value_and_derivative(V t) {
    const V value = Math::rsqrt(1 + t);
    return {value, value * value * value * Math::template constant<V>(-0.5)};
  }
};

struct Cauchy : Algebraic {
  static constexpr const char* kName = "cauchy";
  static constexpr PairStatistic kStatistic = PairStatistic::squared_distance;

  template <class Math, class V>
  static PDAVI_INLINE ValueAndDerivative<V> compute_value_and_derivative(V t) {
    const V value = Math::reciprocal(1 + t);
    return {value, -(value * value)};
  }
};

struct Energy : Algebraic {
  static constexpr const char* kName = "energy";
  static constexpr bool kHasBandwidth = false;
  static constexpr PairStatistic kStatistic = PairStatistic::distance;

  template <class Math, class V>
  static PDAVI_INLINE ValueAndDerivative<V> compute_value_and_derivative(V t) {
    return {-t, V{} - 1};
  }
};

struct Polynomial : Algebraic {
  static constexpr const char* kName = "polynomial";
  static constexpr bool kHasBandwidth = false;
  static constexpr PairStatistic kStatistic = PairStatistic::dot_product;

  template <class Math, class V>
  static PDAVI_INLINE ValueAndDerivative<V> compute_value_and_derivative(V t) {
    const V base = 1 + t, square = base * base;
    return {square * base, 3 * square};
  }
};

// An index into KernelFormulas.
enum class KernelKind : int {};

template <class... Formulas>
struct FormulaList {
  // Calls `body(Formula{})` for the formula of `kind`.
  template <class Body>
  static PDAVI_INLINE void dispatch(KernelKind kind, Body body) {
    int index = 0;
    ((index++ == int(kind) ? (body(Formulas{}), true) : false) || ...);
  }

  static KernelKind find_kind(const std::string& name) {
    int index = 0;
    if (((name == Formulas::kName || (++index, false)) || ...)) return KernelKind(index);
    throw std::invalid_argument("unknown kernel kind: " + name);
  }
};

using KernelFormulas = FormulaList<Gaussian, Laplace, InverseMultiquadric, Cauchy, Energy, Polynomial>;

PDAVI_INLINE double compute_bandwidth(double scale, bool relative, double mean_squared_distance) {
  return relative ? sqrt(scale * mean_squared_distance) : scale;
}

// An estimated σ is 0 only when all rows are equal, and then any other gives the same kernel and gradient.
PDAVI_INLINE double replace_zero_sigma(double sigma) { return sigma == 0 ? 1 : fabs(sigma); }

// t is this times the statistic. A kind with no bandwidth has σ = 1.
template <class Formula>
PDAVI_INLINE double compute_rate(double sigma, Index width) {
  if (Formula::kStatistic == PairStatistic::dot_product) return Formula::kRateFactor / double(width ? width : 1);
  return Formula::kRateFactor / (Formula::kStatistic == PairStatistic::distance ? sigma : sigma * sigma);
}

}  // namespace pdavi::formulas
