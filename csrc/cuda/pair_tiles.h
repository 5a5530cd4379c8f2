// A tile of pair statistics, one per thread, so that few rows still give many blocks. Squared distances come from
// direct differences, and are accurate at any distance from the origin.
#pragma once

#include "cuda/row_views.h"
#include "formulas/constants.h"

namespace pdavi::cuda {

constexpr int kTileSize = 16;    // rows of either side
constexpr int kPanelWidth = 64;  // columns in shared memory at a time

PDAVI_DEVICE int get_tile_row() { return int(threadIdx.x / kTileSize); }
PDAVI_DEVICE int get_tile_column() { return int(threadIdx.x % kTileSize); }

// Indices past the last row are clamped to it. The loads are unconditional, so that all are in flight at once.
template <class Rows, class T>
PDAVI_DEVICE void load_panel(T (&panel)[kTileSize][kPanelWidth + 1], const Rows& rows, Index first_row, Range columns) {
  const int column = threadIdx.x % kPanelWidth;
  const Index clamped_column = formulas::clamp_max(columns.begin + column, columns.end - 1);
#pragma unroll
  for (int step = 0; step < kTileSize * kPanelWidth / kBlockSize; ++step) {
    const int row = step * (kBlockSize / kPanelWidth) + threadIdx.x / kPanelWidth;
    const T value = rows(formulas::clamp_max(first_row + row, rows.size() - 1), clamped_column);
    panel[row][column] = column < columns.size() ? value : 0;
  }
}

// Returns the statistic, over `columns`, of row `x_begin + get_tile_row()` of x and row `y_begin + get_tile_column()`
// of y. The whole block calls this.
template <class Rows, class T = typename Rows::T>
PDAVI_DEVICE T compute_tile_statistic(const Rows& x, Index x_begin, const Rows& y, Index y_begin, Range columns,
                                      bool is_dot_product) {
  __shared__ T x_panel[kTileSize][kPanelWidth + 1], y_panel[kTileSize][kPanelWidth + 1];
  const T *a = x_panel[get_tile_row()], *b = y_panel[get_tile_column()];
  T statistic = 0;
  for (; columns.begin < columns.end; columns.begin += kPanelWidth) {
    __syncthreads();
    load_panel(x_panel, x, x_begin, columns);
    load_panel(y_panel, y, y_begin, columns);
    __syncthreads();
    T partial_sum = 0;
    if (is_dot_product) {
#pragma unroll 16
      for (int k = 0; k < kPanelWidth; ++k) partial_sum += a[k] * b[k];
    } else {
#pragma unroll 16
      for (int k = 0; k < kPanelWidth; ++k) partial_sum += (a[k] - b[k]) * (a[k] - b[k]);
    }
    statistic += partial_sum;
  }
  return statistic;
}

}  // namespace pdavi::cuda
