// Elementary functions of vectors. All propagate NaN.
#pragma once

#include <array>
#include <cmath>

#include "cpu/simd.h"
#include "formulas/constants.h"

namespace pdavi::PDAVI_ISA {

// Coefficients run from the constant term up.
template <class V, class T, std::size_t N>
PDAVI_INLINE V evaluate_polynomial(V x, const std::array<T, N>& coefficients) {
  V value = splat(coefficients[N - 1]);
  PDAVI_UNROLL for (int i = int(N) - 2; i >= 0; --i)
    value = value * x + coefficients[i];
  return value;
}

// 2^f on [-1/2, 1/2]: a Chebyshev fit accurate to 5e-9 for float, Taylor's series to 2e-16 for double.
template <class T>
constexpr auto get_exp2_coefficients() {
  if constexpr (sizeof(T) == 4) {
    return std::array{1.0f, 0.693147182f, 0.240226507f, 0.0555035695f, 0.00961808302f, 0.00133908633f, 0.000154531634f};
  } else {
    std::array<double, 13> series{1};
    for (int i = 1; i < 13; ++i) series[i] = series[i - 1] * formulas::kLn2 / i;
    return series;
  }
}

// log2(m) / t as a series in t², for t = (m - 1) / (m + 1).
template <std::size_t Terms>
constexpr auto compute_log2_series() {
  std::array<double, Terms> series{};
  for (std::size_t i = 0; i < Terms; ++i) series[i] = 2 * formulas::kLog2E / double(2 * i + 1);
  return series;
}

template <class T>
struct FloatFormat {
  static constexpr int fraction_bits = std::numeric_limits<T>::digits - 1;
  static constexpr int bias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds to an integer, which is then in the sum's lowest bits.
  static constexpr T integer_shift = T(Bits<T>(3) << (fraction_bits - 1));
  using Unsigned = Vec<std::make_unsigned_t<Bits<T>>>;
};

struct Math {
  template <class V>
  static PDAVI_INLINE V constant(double value) {
    return splat(Lane<V>(value));
  }

  template <class V>
  static PDAVI_INLINE V reciprocal(V x) {
    return 1 / x;
  }

  // Within 3 ulp for positive normal x, without the divider, which a square root also needs.
  template <class V>
  static PDAVI_INLINE V approximate_reciprocal(V x) {
#ifdef __AVX2__
    if constexpr (sizeof(Lane<V>) == 4) {
      x = clamp_vector_max(x, splat(std::numeric_limits<float>::max()));
#ifdef __AVX512F__
      const V estimate = _mm512_rcp14_ps(x);
#else
      const V estimate = _mm256_rcp_ps(x);
#endif
      return estimate + estimate * (1 - x * estimate);
    }
#endif
    return 1 / x;
  }

  template <class V>
  static PDAVI_INLINE V sqrt(V x) {
#if defined(__AVX512F__)
    if constexpr (sizeof(Lane<V>) == 4) return _mm512_sqrt_ps(x);
    else return _mm512_sqrt_pd(x);
#elif defined(__AVX2__)
    if constexpr (sizeof(Lane<V>) == 4) return _mm256_sqrt_ps(x);
    else return _mm256_sqrt_pd(x);
#else
    PDAVI_UNROLL for (int lane = 0; lane < kLanes<Lane<V>>; ++lane)
      x[lane] = std::sqrt(x[lane]);
    return x;
#endif
  }

  // Within 1 ulp for positive normal x, and exactly 1 at 1. Infinity may be treated as the largest finite number.
  template <class V>
  static PDAVI_INLINE V rsqrt(V x) {
#ifdef __AVX2__
    if constexpr (sizeof(Lane<V>) == 4) {  // a third-order correction of the hardware's estimate
      x = clamp_vector_max(x, splat(std::numeric_limits<float>::max()));
#ifdef __AVX512F__
      const V estimate = _mm512_rsqrt14_ps(x);
#else
      const V estimate = _mm256_rsqrt_ps(x);
#endif
      const V residual = 1 - x * estimate * estimate;
      return estimate + estimate * residual * (0.5f + 0.375f * residual);
    }
#endif
    return 1 / sqrt(x);
  }

  // Within 2 ulp, for x up to the largest exponent. Exactly 1 at 0, and 0 where the result would be subnormal.
  template <class V>
  static PDAVI_INLINE V exp2(V x) {
    using T = Lane<V>;
    constexpr auto coefficients = get_exp2_coefficients<T>();
#ifdef __AVX512F__
    constexpr int nearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
    if constexpr (sizeof(T) == 4) {
      const V fraction = _mm512_reduce_ps(x, nearest);
      return _mm512_scalef_ps(evaluate_polynomial(fraction, coefficients), x - fraction);
    } else {
      const V fraction = _mm512_reduce_pd(x, nearest);
      return _mm512_scalef_pd(evaluate_polynomial(fraction, coefficients), x - fraction);
    }
#else
    using Format = FloatFormat<T>;
    x = clamp_vector_min(x, splat(T(-Format::bias)));
    const V shifted = x + (Format::integer_shift + Format::bias);
    const V fraction = x - (shifted - (Format::integer_shift + Format::bias));
    return evaluate_polynomial(fraction, coefficients) * V(typename Format::Unsigned(shifted) << Format::fraction_bits);
#endif
  }

  // Within 3 ulp, for positive normal x.
  template <class V>
  static PDAVI_INLINE V log2(V x) {
    using T = Lane<V>;
    using Format = FloatFormat<T>;
    using Unsigned = typename Format::Unsigned;
    // x = 2^exponent · m with m in [√½, √2)
    const Unsigned one = Unsigned(splat(T(1))), sqrt_half = Unsigned(splat(T(0.70710678118654752)));
    const Unsigned biased = (Unsigned(x) + (one - sqrt_half)) >> Format::fraction_bits;
    const V m = V(Unsigned(x) + one - (biased << Format::fraction_bits));
    V exponent = V(biased + Unsigned(splat(Format::integer_shift))) - (Format::integer_shift + Format::bias);
    exponent += x * 0;  // the bit operations dropped any NaN
    if constexpr (sizeof(T) == 4) {
      constexpr std::array coefficients{1.44269499f,   -0.721352931f, 0.480916708f, -0.360225182f, 0.287288882f,
                                        -0.249271822f, 0.232652579f,  -0.142759734f};  // of log2(m) / (m - 1)
      return evaluate_polynomial(m - 1, coefficients) * (m - 1) + exponent;
    } else {
      constexpr auto series = compute_log2_series<10>();
      const V t = (m - 1) / (m + 1);
      return evaluate_polynomial(t * t, series) * t + exponent;
    }
  }

  template <class V>
  static PDAVI_INLINE V log(V x) {
    return log2(x) * Lane<V>(formulas::kLn2);
  }

  // ln(1 + x) for x ≥ 0. The second term restores what rounding 1 + x lost.
  template <class V>
  static PDAVI_INLINE V log1p(V x) {
    const V sum = 1 + x;
    return log(sum) + (x - (sum - 1)) / sum;
  }
};

// log2 as one cubic for each 16th of [1, 2). Each coefficient is fitted after those above it have been rounded, so that
// it absorbs their rounding.
constexpr std::array<std::array<float, 16>, 4> fit_log2_cubics() {
  const auto compute_exact = [](double m) {
    constexpr auto series = compute_log2_series<20>();
    const double t = (m - 1) / (m + 1);
    double sum = 0;
    for (int i = 19; i >= 0; --i) sum = sum * t * t + series[i];
    return sum * t;
  };
  std::array<std::array<float, 16>, 4> table{};
  for (int interval = 0; interval < 16; ++interval) {
    const double m = 1 + (interval + 0.5) / 16, h = 0.91 / 32;
    const float cube = float(formulas::kLog2E / (3 * m * m * m));
    const auto compute_residual = [&](double point) { return compute_exact(point) - cube * point * point * point; };
    const float square =
        float((compute_residual(m + h) - 2 * compute_residual(m) + compute_residual(m - h)) / (2 * h * h));
    const float linear = float((compute_residual(m + h) - compute_residual(m - h)) / (2 * h) - 2 * square * m);
    table[3][interval] = cube;
    table[2][interval] = square;
    table[1][interval] = linear;
    table[0][interval] = float(compute_residual(m) - (square * m + linear) * m);
  }
  return table;
}

// For sums that need log2 to 3e-7 absolute rather than to a few ulp. That takes fewer AVX-512 instructions.
struct CoarseMath : Math {
  using Math::log2;
#ifdef __AVX512F__
  static PDAVI_INLINE Vec<float> log2(Vec<float> x) {
    static constexpr auto table = fit_log2_cubics();
    const __m512i interval = _mm512_srli_epi32(__m512i(x), FloatFormat<float>::fraction_bits - 4);
    const auto look_up_coefficient = [&](int power) PDAVI_LAMBDA {
      return Vec<float>(_mm512_permutexvar_ps(interval, load(table[power].data())));
    };
    const Vec<float> m = _mm512_getmant_ps(x, _MM_MANT_NORM_1_2, _MM_MANT_SIGN_zero);
    return ((look_up_coefficient(3) * m + look_up_coefficient(2)) * m + look_up_coefficient(1)) * m +
           look_up_coefficient(0) + _mm512_getexp_ps(x);
  }
#endif
};

}  // namespace pdavi::PDAVI_ISA
