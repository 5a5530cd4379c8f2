// The gradient of a few rows from one coefficient per pair, by direct differences, with one thread per column.
#pragma once

#include "cuda/row_views.h"

namespace pdavi::cuda {

constexpr int kGradientRows = 4;  // per block

// Calls `store(i, column, Σ_j get_coefficients(j)[i - first_row] · (others_j - rows_i))` for kGradientRows rows i from
// `first_row` and the first kBlockSize of `columns`. If `is_dot_product`, rows_i is not subtracted. The whole block
// calls this.
template <class Rows, class GetCoefficients, class Store>
PDAVI_DEVICE void accumulate_gradient(const Rows& rows, Index first_row, const Rows& others, Range columns,
                                      bool is_dot_product, GetCoefficients get_coefficients, Store store) {
  using T = typename Rows::T;
  __shared__ Vector<T, kGradientRows> coefficients[kBlockSize];
  const Index column = columns.begin + threadIdx.x;
  const bool in_bounds = column < columns.end;
  T row_values[kGradientRows], totals[kGradientRows] = {};
#pragma unroll
  for (int i = 0; i < kGradientRows; ++i)
    row_values[i] = in_bounds && !is_dot_product && first_row + i < rows.size() ? rows(first_row + i, column) : 0;
  for (Index begin = 0; begin < others.size(); begin += kBlockSize) {
    const int count = int(others.size() - begin < kBlockSize ? others.size() - begin : kBlockSize);
    __syncthreads();
    if (int(threadIdx.x) < count) coefficients[threadIdx.x] = get_coefficients(begin + threadIdx.x);
    __syncthreads();
    T partial_sums[kGradientRows] = {};
    others.for_each(begin, in_bounds ? count : 0, column, [&](int j, T other) {
#pragma unroll
      for (int i = 0; i < kGradientRows; ++i) partial_sums[i] += coefficients[j][i] * (other - row_values[i]);
    });
#pragma unroll
    for (int i = 0; i < kGradientRows; ++i) totals[i] += partial_sums[i];
  }
#pragma unroll
  for (int i = 0; i < kGradientRows; ++i)
    if (in_bounds && first_row + i < rows.size()) store(first_row + i, column, totals[i]);
}

}  // namespace pdavi::cuda
