// Masks, transposes and sums of tile buffers.
#pragma once

#include "cpu/pairwise/tiles.h"

namespace pdavi::PDAVI_ISA {

// Zeroes the entries of a row group that are no pair of the domain: the padding out to full vectors of rows and
// columns, rows outside the band, the lower triangle and, unless `include_diagonal`, the diagonal, where a NaN stays.
// `rows` points to column 0 of the group's first row.
template <class T>
void mask_row_group(const Tile& tile, const RowGroup& group, bool include_diagonal, T* rows) {
  constexpr Index lanes = kLanes<T>, stride = kTileStride<T>;
  if (const Index remainder = group.column_end % lanes) {
    const auto is_column = get_lane_indices<T>() < Bits<T>(remainder);
    T* last = rows + group.column_end - remainder;
    for (Index r = 0; r < lanes; ++r) store(last + r * stride, is_column ? load(last + r * stride) : Vec<T>{});
  }
  if (tile.is_diagonal()) {
    T* square = rows + group.first_column;
    PDAVI_UNROLL for (int r = 0; r < lanes; ++r) {
      const Vec<T> row = load(square + r * stride), masked = get_lane_indices<T>() < r ? Vec<T>{} : row;
      store(square + r * stride, get_lane_indices<T>() == r ? row * T(include_diagonal) : masked);
    }
  }
  if (group.first_row >= tile.band_begin && group.first_row + lanes <= tile.band_end) return;
  for (Index r = 0; r < lanes; ++r)
    if (group.first_row + r < tile.band_begin || group.first_row + r >= tile.band_end)
      for (Index j = group.first_column; j < group.column_end; j += lanes) store(rows + r * stride + j, Vec<T>{});
}

// After this, twice the sum over the upper triangle is the sum over all ordered pairs.
template <class T>
void halve_diagonal(const Tile& tile, const RowGroup& group, T* rows) {
  if (!tile.is_diagonal()) return;
  for (Index r = 0; r < group.row_count; ++r) rows[r * kTileStride<T> + group.first_column + r] *= T(0.5);
}

// Copies the upper triangle of a diagonal tile to the lower.
template <class T>
void mirror_upper_triangle(Index side, T* buffer) {
  constexpr Index lanes = kLanes<T>, stride = kTileStride<T>;
  for (Index i = 0; i < side; i += lanes) {
    T* diagonal = buffer + i * stride + i;
    Vec<T> square[lanes];
    PDAVI_UNROLL for (int r = 0; r < lanes; ++r)
      square[r] = load(diagonal + r * stride);
    transpose(square);
    PDAVI_UNROLL for (int r = 0; r < lanes; ++r)
      store(diagonal + r * stride, get_lane_indices<T>() < r ? square[r] : load(diagonal + r * stride));
    for (Index j = i + lanes; j < side; j += lanes)
      transpose_square(buffer + i * stride + j, stride, buffer + j * stride + i, stride);
  }
}

// The sums of a tile's rows and of its columns.
template <class T>
struct MarginalSums {
  double rows[kTileSide<T>], columns[kTileSide<T>];

  void clear(const Tile& tile) {
    std::fill_n(rows, round_up(tile.rows.count, kLanes<T>), 0.0);
    std::fill_n(columns, round_up(tile.columns.count, kLanes<T>), 0.0);
  }

  // `values` is a masked row group.
  void add_row_group(const RowGroup& group, const T* values) {
    Vec<T> row_sums[kLanes<T>] = {};
    for (Index j = group.first_column; j < group.column_end; j += kLanes<T>) {
      Vec<T> column_sums[2] = {};
      PDAVI_UNROLL for (int r = 0; r < kLanes<T>; ++r) {
        const Vec<T> value = load(values + r * kTileStride<T> + j);
        row_sums[r] += value;
        column_sums[r % 2] = r < 2 ? value : column_sums[r % 2] + value;
      }
      add_to_doubles(columns + j, column_sums[0] + column_sums[1]);
    }
    add_to_doubles(rows + group.first_row, sum_each_vector(row_sums));
  }

  // Adds the sums of one side to `totals`, which is indexed by packed row. A diagonal tile has only one side, which
  // takes both: its diagonal counts twice.
  void add_to_totals(const Tile& tile, bool is_transposed, double* totals) const {
    if (!is_transposed)
      for (Index i = 0; i < tile.rows.count; ++i) totals[tile.rows.first + i] += rows[i];
    if (is_transposed || tile.is_diagonal())
      for (Index j = 0; j < tile.columns.count; ++j) totals[tile.columns.first + j] += columns[j];
  }
};

}  // namespace pdavi::PDAVI_ISA
