// The statistics of the rows that bandwidths, centring and scaling need before the first tile.
#pragma once

#include "cpu/memory.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace pdavi::PDAVI_ISA {

// Computed in O((n + m)d). y may have no rows.
template <class T>
struct Moments {
  T* mean;                         // of all rows
  double cross_squared_distance;   // the mean over pairs of a row of x and a row of y
  double pooled_squared_distance;  // the mean over pairs of any two rows
  double pooled_dot_product;       // likewise

  Moments(Index max_threads, const Matrix& x, const Matrix& y, Scratch& scratch)
      : mean(scratch.allocate<T>(x.columns)) {
    const Index width = x.columns, row_count = x.rows + y.rows;
    const int thread_count = choose_thread_count(max_threads, double(row_count) * (10 + width / 3.0));
    const PerWorker<T> buffers(scratch, thread_count, kUnrolledRows * width);
    const PerWorker<double> sums(scratch, thread_count, 4 * width);  // Σ v and Σ v² by column, for x and then for y
    // Offsets from the first row keep the sums from cancelling, and make them exactly 0 for equal rows.
    double* origin = scratch.allocate<double>(width);
    copy_row(x.rows ? x : y, 0, 0, width, origin);

    for_each_partition(thread_count, row_count, 1, [&](int worker, Index begin, Index end) {
      std::fill_n(sums[worker], 4 * width, 0.0);
      add_rows(x, begin, std::min(end, x.rows), origin, buffers[worker], sums[worker]);
      add_rows(y, std::max<Index>(begin - x.rows, 0), end - x.rows, origin, buffers[worker], sums[worker] + 2 * width);
    });

    double* totals = sums[0];
    for (int worker = 1; worker < thread_count; ++worker)
      for (Index k = 0; k < 4 * width; ++k) totals[k] += sums[worker][k];
    const double x_weight = 1.0 / std::max<Index>(x.rows, 1), y_weight = 1.0 / std::max<Index>(y.rows, 1);
    const double pooled_weight = 1.0 / row_count;
    double cross = 0, pooled = 0, dot_product = 0;
#pragma omp simd reduction(+ : cross, pooled, dot_product)
    for (Index k = 0; k < width; ++k) {
      const double x_sum = totals[k], x_squares = totals[width + k];
      const double y_sum = totals[2 * width + k], y_squares = totals[3 * width + k];
      const double offset = (x_sum + y_sum) * pooled_weight, center = origin[k] + offset;
      mean[k] = T(center);
      cross += x_squares * x_weight + y_squares * y_weight - 2 * (x_sum * x_weight) * (y_sum * y_weight);
      pooled += 2 * ((x_squares + y_squares) * pooled_weight - offset * offset);
      dot_product += center * center;
    }
    cross_squared_distance = cross;
    pooled_squared_distance = pooled;
    pooled_dot_product = dot_product;
  }

 private:
  static constexpr int kUnrolledRows = 4;  // per load and store of the sums

  template <int Rows = kUnrolledRows>
  static void add_rows(const Matrix& source, Index row, Index end, const double* origin, T* buffer, double* sums) {
    const Index width = source.columns;
    for (; row + Rows <= end; row += Rows) {
      const T* values[Rows];
      for (int r = 0; r < Rows; ++r) values[r] = read_row(source, row + r, 0, width, buffer + r * width);
#pragma omp simd
      for (Index k = 0; k < width; ++k) {
        double sum = sums[k], square_sum = sums[width + k];
        PDAVI_UNROLL for (int r = 0; r < Rows; ++r) {
          const double offset = values[r][k] - origin[k];
          sum += offset;
          square_sum += offset * offset;
        }
        sums[k] = sum;
        sums[width + k] = square_sum;
      }
    }
    if constexpr (Rows > 1) add_rows<1>(source, row, end, origin, buffer, sums);
  }
};

}  // namespace pdavi::PDAVI_ISA
