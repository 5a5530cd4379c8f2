// Rows converted to probability distributions for the Jensen-Shannon kernels.
#pragma once

#include <cmath>

#include "cpu/memory.h"
#include "cpu/rows.h"
#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "formulas/entropy.h"

namespace pdavi::PDAVI_ISA {

// Rows of probabilities times `scale`, clamped above 0 and padded to full vectors with negligible values.
template <class T>
struct Distributions {
  T* data;
  Index width;
  Index stride = get_padded_stride<T>(width);

  T* operator[](Index row) const { return data + row * stride; }

  // Sets `row` from row `source_row` of `source`, or to padding where `source` has no such row.
  void set_row(Index row, const Matrix& source, Index source_row, bool from_logits, T scale = 1) const {
    T* p = (*this)[row];
    const Index count = source_row < source.rows ? width : 0;
    const T* values = count ? read_row(source, source_row, 0, count, p) : p;
    if (from_logits) {
      const T max_logit = find_maximum(values, count);
      scale /= T(sum_vectors<T>(count, [&](auto slice) PDAVI_LAMBDA {
        const Vec<T> weight = Math::exp2((slice.load(values, -kInfinity<T>) - max_logit) * T(formulas::kLog2E));
        store(p + slice.offset, weight);
        return weight;
      }));
      values = p;
    }
    for_each_vector<T>(0, count, [&](auto slice) PDAVI_LAMBDA {
      store(p + slice.offset, formulas::clamp_probability<T>(slice.load(values) * scale));
    });
    for (Index i = round_up(count, kLanes<T>); i < width; i += kLanes<T>)
      store(p + i, formulas::clamp_probability<T>(Vec<T>{}));
  }
};

// The power of two that takes the largest probability of these rows to about 1, and so the dominant logarithms to about
// 0, where their rounding errors are smallest.
template <class T>
T choose_logarithm_scale(const Distributions<T>& rows, Index count) {
  T largest = 0;
  for (Index row = 0; row < count; ++row) {
    const T row_maximum = find_maximum(rows[row], rows.width);
    if (row_maximum > largest) largest = row_maximum;
  }
  return largest > T(1e-12) && largest < 1 ? std::ldexp(T(1), -std::ilogb(largest * T(1.3))) : 1;
}

// The thread count for comparing `rows` rows with `other_count` other rows.
template <class T>
int choose_comparison_thread_count(Index max_threads, Index rows, Index other_count, Index width) {
  const double cycles = double(rows) * (100 + 5.0 * double(other_count + 3) * divide_up(width, kLanes<T>));
  // Every thread loads all the other rows from the core that prepared them, and returns a gradient for them. That
  // takes as long as comparing them with several rows, and a small call is faster on one core.
  constexpr double kMinCycles = 500e3;
  constexpr Index kMinRows = 16;
  return cycles < kMinCycles ? 1 : choose_thread_count(std::min(max_threads, divide_up(rows, kMinRows)), cycles);
}

}  // namespace pdavi::PDAVI_ISA
