// Vectors as wide as the instruction set that this file is being compiled for, on GCC's and Clang's vector extensions.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "formulas/constants.h"

#define PDAVI_UNROLL _Pragma("GCC unroll 32")
#define PDAVI_LAMBDA __attribute__((always_inline))

namespace pdavi::PDAVI_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

constexpr Index divide_up(Index value, Index step) { return (value + step - 1) / step; }
constexpr Index round_up(Index value, Index step) { return divide_up(value, step) * step; }

// A row stride of an odd number of vectors, so that the rows of a tile do not conflict in a few cache sets.
template <class T>
constexpr Index get_padded_stride(Index columns) {
  return (divide_up(columns, kLanes<T>) | 1) * kLanes<T>;
}

template <class T>
PDAVI_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
PDAVI_INLINE Vec<T> load(const T* source) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  return *reinterpret_cast<const Unaligned*>(source);
}

template <class T>
PDAVI_INLINE void store(T* destination, Vec<T> value) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(destination) = value;
}

template <class T>
PDAVI_INLINE Vec<Bits<T>> get_lane_indices() {
  Vec<Bits<T>> indices{};
  PDAVI_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane)
    indices[lane] = lane;
  return indices;
}

// Like formulas::clamp_min and clamp_max, for which GCC emits a comparison and a blend if the bound is a constant.
template <class V>
PDAVI_INLINE V clamp_vector_min(V value, V bound) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Lane<V>) == 4) return _mm256_max_ps(bound, value);
#endif
  return formulas::clamp_min(value, bound);
}

template <class V>
PDAVI_INLINE V clamp_vector_max(V value, V bound) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Lane<V>) == 4) return _mm256_min_ps(bound, value);
#endif
  return formulas::clamp_max(value, bound);
}

// Bit i of the result is whether lane i of `a` is below that of `b`.
template <class V>
PDAVI_INLINE unsigned compare_less(V a, V b) {
  [[maybe_unused]] constexpr bool is_float = sizeof(Lane<V>) == 4;
#if defined(__AVX512F__)
  if constexpr (is_float) return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
  else return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ);
#elif defined(__AVX2__)
  return is_float ? _mm256_movemask_ps(__m256(a < b)) : _mm256_movemask_pd(__m256d(a < b));
#elif defined(__SSE2__)
  return is_float ? _mm_movemask_ps(__m128(a < b)) : _mm_movemask_pd(__m128d(a < b));
#else
  unsigned mask = 0;
  PDAVI_UNROLL for (int lane = 0; lane < kLanes<Lane<V>>; ++lane)
    mask |= unsigned(a[lane] < b[lane]) << lane;
  return mask;
#endif
}

// Adds each lane of `value` to its element of `sums`.
template <class V>
PDAVI_INLINE void add_to_doubles(double* sums, V value) {
  typedef double Doubles __attribute__((vector_size(kLanes<Lane<V>> * sizeof(double)), aligned(sizeof(double))));
  *reinterpret_cast<Doubles*>(sums) += __builtin_convertvector(value, Doubles);
}

// One full vector of an array, from `offset`.
template <class T>
struct FullVector {
  Index offset;
  static constexpr int count = kLanes<T>;

  PDAVI_INLINE Vec<T> load(const T* array, T = 0) const { return PDAVI_ISA::load(array + offset); }
  PDAVI_INLINE void store(T* array, Vec<T> value) const { PDAVI_ISA::store(array + offset, value); }
};

// The last `count` elements of an array. Lanes past them load as `fill` and touch no memory.
template <class T>
struct PartialVector {
  Index offset;
  int count;

  PDAVI_INLINE Vec<T> load(const T* array, T fill = 0) const {
    const T* source = array + offset;
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return _mm512_mask_loadu_ps(splat(fill), (1u << count) - 1, source);
    else return _mm512_mask_loadu_pd(splat(fill), (1u << count) - 1, source);
#elif defined(__AVX2__)
    const auto is_inside = get_lane_indices<T>() < count;
    return is_inside ? Vec<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(source), __m256i(is_inside)))
                     : splat(fill);
#else
    Vec<T> value = splat(fill);
    PDAVI_UNROLL for (int lane = 0; lane < kLanes<T> - 1; ++lane)
      if (lane < count) value[lane] = source[lane];
    return value;
#endif
  }

  PDAVI_INLINE void store(T* array, Vec<T> value) const {
    T* destination = array + offset;
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(destination, (1u << count) - 1, value);
    else _mm512_mask_storeu_pd(destination, (1u << count) - 1, value);
#else
    PDAVI_UNROLL for (int lane = 0; lane < kLanes<T> - 1; ++lane)
      if (lane < count) destination[lane] = value[lane];
#endif
  }
};

// Calls `body` with a FullVector or PartialVector for each slice of [begin, end).
template <class T, class Body>
PDAVI_INLINE void for_each_vector(Index begin, Index end, Body body) {
  for (; begin + kLanes<T> <= end; begin += kLanes<T>) body(FullVector<T>{begin});
  if (begin < end) body(PartialVector<T>{begin, int(end - begin)});
}

template <int Span, int Upper, class V, int... L>
PDAVI_INLINE V shuffle_lanes(V a, V b, std::integer_sequence<int, L...>) {
  constexpr int lanes = sizeof...(L);
#ifdef __clang__
  return __builtin_shufflevector(a, b, ((L & Span ? lanes + L - Span : L) + Upper * Span)...);
#else
  return __builtin_shuffle(a, b, Vec<Bits<Lane<V>>>{((L & Span ? lanes + L - Span : L) + Upper * Span)...});
#endif
}

// Swaps the odd blocks of `Span` lanes in a with the even blocks in b: one step of a transpose.
template <int Span, class V>
PDAVI_INLINE void exchange_lanes(V& a, V& b) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<Lane<V>>>{};
  const V lower = shuffle_lanes<Span, 0>(a, b, lanes);
  b = shuffle_lanes<Span, 1>(a, b, lanes);
  a = lower;
}

template <class V, int Span = kLanes<Lane<V>> / 2>
PDAVI_INLINE void transpose(V* square) {
  PDAVI_UNROLL for (int i = 0; i < kLanes<Lane<V>>; ++i)
    if (!(i & Span)) exchange_lanes<Span>(square[i], square[i + Span]);
  if constexpr (Span > 1) transpose<V, Span / 2>(square);
}

template <class T>
PDAVI_INLINE void transpose_square(const T* source, Index from_stride, T* destination, Index to_stride) {
  Vec<T> square[kLanes<T>];
  PDAVI_UNROLL for (int i = 0; i < kLanes<T>; ++i)
    square[i] = load(source + i * from_stride);
  transpose(square);
  PDAVI_UNROLL for (int i = 0; i < kLanes<T>; ++i)
    store(destination + i * to_stride, square[i]);
}

// Lane i of the result is the sum of vectors[i], for as many vectors as there are lanes. Overwrites them.
template <class V, int Span = kLanes<Lane<V>> / 2>
PDAVI_INLINE V sum_each_vector(V* vectors) {
  PDAVI_UNROLL for (int i = 0; i < Span; ++i) {
    exchange_lanes<Span>(vectors[i], vectors[i + Span]);
    vectors[i] += vectors[i + Span];
  }
  if constexpr (Span > 1) return sum_each_vector<V, Span / 2>(vectors);
  else return vectors[0];
}

template <class V, class Combine, int Span = kLanes<Lane<V>> / 2>
PDAVI_INLINE Lane<V> reduce_lanes(V value, Combine combine) {
  value = combine(value, shuffle_lanes<Span, 1>(value, value, std::make_integer_sequence<int, kLanes<Lane<V>>>{}));
  if constexpr (Span > 1) return reduce_lanes<V, Combine, Span / 2>(value, combine);
  else return value[0];
}

template <class V>
PDAVI_INLINE Lane<V> sum_lanes(V value) {
  return reduce_lanes(value, [](V a, V b) PDAVI_LAMBDA { return a + b; });
}

// Ignores NaNs.
template <class T>
PDAVI_INLINE T find_maximum(const T* values, Index count) {
  Vec<T> even_maximum = splat(-kInfinity<T>),
         odd_maximum = even_maximum;  // two chains, to hide the comparison's latency
  Index i = 0;
  for (; i + 2 * kLanes<T> <= count; i += 2 * kLanes<T>) {
    even_maximum = formulas::clamp_min(even_maximum, load(values + i));
    odd_maximum = formulas::clamp_min(odd_maximum, load(values + i + kLanes<T>));
  }
  for_each_vector<T>(i, count, [&](auto slice) PDAVI_LAMBDA {
    even_maximum = formulas::clamp_min(even_maximum, slice.load(values, -kInfinity<T>));
  });
  return reduce_lanes(formulas::clamp_min(even_maximum, odd_maximum),
                      [](Vec<T> a, Vec<T> b) PDAVI_LAMBDA { return formulas::clamp_min(a, b); });
}

// Vectors summed in T before the partial sum is added to a double, which bounds the rounding error of a long sum.
constexpr Index kSumVectors = 64;

// The sum of the vectors that `compute_term` returns for each slice of [0, count).
template <class T, class Term>
PDAVI_INLINE double sum_vectors(Index count, Term compute_term) {
  double total = 0;
  for (Index begin = 0; begin < count; begin += kSumVectors * kLanes<T>) {
    Vec<T> sum{};
    const Index end = std::min(count, begin + kSumVectors * kLanes<T>);
    for_each_vector<T>(begin, end, [&](auto slice) PDAVI_LAMBDA { sum += compute_term(slice); });
    total += sum_lanes(sum);
  }
  return total;
}

}  // namespace pdavi::PDAVI_ISA
