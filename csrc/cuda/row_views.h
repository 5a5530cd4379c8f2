// Read access to the rows of one matrix or of two concatenated matrices, in the accumulator type.
#pragma once

#include "cuda/elements.h"

namespace pdavi::cuda {

struct Range {
  Index begin, end;

  PDAVI_INLINE Index size() const { return end - begin; }
};

template <class Element>
struct MatrixRows {
  using T = Accumulator<Element>;
  const Matrix& matrix;

  PDAVI_DEVICE Index size() const { return matrix.rows; }
  PDAVI_DEVICE T operator()(Index row, Index column) const { return T(get_element<Element>(matrix, row, column)); }

  // Calls `body(j, value)` with the value in `column` of row `first_row + j`, for each j < `row_count`.
  template <class Body>
  PDAVI_DEVICE void for_each(Index first_row, int row_count, Index column, Body body) const {
#pragma unroll 8
    for (int j = 0; j < row_count; ++j) body(j, (*this)(first_row + j, column));
  }
};

// The rows of x followed by the rows of y.
template <class Element>
struct ConcatenatedRows {
  using T = Accumulator<Element>;
  const Matrix &x, &y;

  PDAVI_DEVICE Index size() const { return x.rows + y.rows; }

  // Selects each operand separately, because a branch would serialise consecutive loads.
  PDAVI_DEVICE T operator()(Index row, Index column) const {
    const bool in_x = row < x.rows;
    const Index x_offset = row * x.row_stride, y_offset = (row - x.rows) * y.row_stride;
    const Element* start = static_cast<const Element*>(in_x ? x.data : y.data) + (in_x ? x_offset : y_offset);
    return T(start[column * (in_x ? x.column_stride : y.column_stride)]);
  }

  template <class Body>
  PDAVI_DEVICE void for_each(Index first_row, int row_count, Index column, Body body) const {
    const Index x_remainder = x.rows - first_row;
    const int x_count = x_remainder <= 0 ? 0 : x_remainder < row_count ? int(x_remainder) : row_count;
    MatrixRows<Element>{x}.for_each(first_row, x_count, column, body);
    MatrixRows<Element>{y}.for_each(x_count - x_remainder, row_count - x_count, column,
                                    [&](int j, T value) { body(x_count + j, value); });
  }
};

// A register array that is loaded from and stored to memory in 16-byte accesses.
template <class T, int kSize>
struct alignas(16) Vector {
  T values[kSize];

  PDAVI_DEVICE T& operator[](int index) { return values[index]; }
  PDAVI_DEVICE T operator[](int index) const { return values[index]; }
};

}  // namespace pdavi::cuda
