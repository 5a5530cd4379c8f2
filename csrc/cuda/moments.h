// Column moments, from which the mean of a pair statistic follows in time linear in the rows.
#pragma once

#include "cuda/row_views.h"

namespace pdavi::cuda {

// Sums of one column's offsets from an origin. With one of the rows as the origin they do not cancel, and are exactly
// 0 for equal rows.
struct ColumnMoments {
  double sum = 0, square_sum = 0;

  template <class Element>
  PDAVI_DEVICE void add_rows(const MatrixRows<Element>& rows, Index column, double origin, int first_row = 0,
                             int row_step = 1) {
#pragma unroll 8
    for (Index row = first_row; row < rows.size(); row += row_step) {
      const double offset = rows(row, column) - origin;
      sum += offset;
      square_sum += offset * offset;
    }
  }
};

// Returns one column's term of the mean squared distance between `a_count` rows and `b_count` rows.
PDAVI_DEVICE double compute_mean_squared_difference(const ColumnMoments& a, Index a_count, const ColumnMoments& b,
                                                    Index b_count) {
  const double a_weight = 1 / double(a_count), b_weight = 1 / double(b_count);
  return a.square_sum * a_weight + b.square_sum * b_weight - 2 * (a.sum * a_weight) * (b.sum * b_weight);
}

// Returns one column's term of the mean dot product among `row_count` rows.
PDAVI_DEVICE double compute_mean_product(const ColumnMoments& moments, Index row_count, double origin) {
  const double mean = origin + moments.sum / double(row_count);
  return mean * mean;
}

}  // namespace pdavi::cuda
