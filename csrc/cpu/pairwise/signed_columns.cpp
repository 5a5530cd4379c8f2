// Normalises each column of two sides' weights, for the quadratic forms of class-wise MMD.
#include <stdexcept>
#include <string>

#include "cpu/memory.h"
#include "cpu/operations.h"
#include "cpu/rows.h"

namespace pdavi::PDAVI_ISA {
namespace {

// Copies `weights` to `values`, and sums each column.
template <class T>
void copy_and_sum_columns(const char* name, In weights, T* values, double* totals) {
  const Index columns = weights.columns;
  std::fill_n(totals, columns, 0.0);
  for (Index row = 0; row < weights.rows; ++row) {
    T* row_values = values + row * columns;
    copy_row(weights, row, 0, columns, row_values);
    for (Index c = 0; c < columns; ++c) totals[c] += row_values[c];
  }
  Vec<T> minimum{};
  for_each_vector<T>(0, weights.rows * columns, [&](auto slice) PDAVI_LAMBDA {
    minimum = slice.load(values) < minimum ? slice.load(values) : minimum;
  });
  if (sum_lanes(minimum) < 0) throw std::invalid_argument(std::string(name) + " must not be negative");
}

template <class T>
void divide_columns(T* values, Index rows, Index columns, const T* totals) {
  for (T* row = values; row < values + rows * columns; row += columns)
    for_each_vector<T>(0, columns,
                       [&](auto slice) PDAVI_LAMBDA { slice.store(row, slice.load(row) / slice.load(totals, 1)); });
}

}  // namespace

void signed_columns(Index, In x, In x_weights, In y_weights, Out values) {
  dispatch_accumulator_type(x, [&](auto zero) {
    using T = decltype(zero);
    Scratch scratch;
    const Index columns = values.columns;
    T *x_values = static_cast<T*>(values.data), *y_values = x_values + x_weights.rows * columns;
    double *x_sums = scratch.allocate<double>(2 * columns), *y_sums = x_sums + columns;
    T *x_totals = scratch.allocate<T>(2 * columns), *y_totals = x_totals + columns;
    copy_and_sum_columns("x_weights", x_weights, x_values, x_sums);
    copy_and_sum_columns("y_weights", y_weights, y_values, y_sums);
    for (Index c = 0; c < columns; ++c) {
      const bool is_empty = x_sums[c] == 0 || y_sums[c] == 0;
      x_totals[c] = is_empty ? kInfinity<T> : T(x_sums[c]);
      y_totals[c] = is_empty ? kInfinity<T> : T(-y_sums[c]);
    }
    divide_columns(x_values, x_weights.rows, columns, x_totals);
    divide_columns(y_values, y_weights.rows, columns, y_totals);
  });
}

}  // namespace pdavi::PDAVI_ISA
