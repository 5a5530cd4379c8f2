// The columns of values that a tile of kernel values multiplies, packed for the register-tiled loop.
#pragma once

#include "cpu/pairwise/strip_matrix.h"
#include "cpu/pairwise/tiles.h"
#include "cpu/rows.h"

namespace pdavi::PDAVI_ISA {

// Calls `body(row, column, square)` for each lanes x lanes square of `matrix` minus `center`, zero past its edges.
template <class T, class Body>
void for_each_square(Index max_threads, const Matrix& matrix, T center, Body body) {
  constexpr Index lanes = kLanes<T>, chunk_width = 16 * lanes;
  const bool is_column_major = matrix.row_stride == 1 && matrix.column_stride != 1;
  const Matrix source = is_column_major ? matrix.transposed() : matrix;  // read along its contiguous dimension
  const int thread_count = choose_thread_count(max_threads, double(matrix.rows) * matrix.columns);
  for_each_partition(thread_count, source.rows, lanes, [&](int, Index begin, Index end) {
    T chunks[lanes][chunk_width];
    for (Index i = begin; i < end; i += lanes) {
      for (Index first = 0; first < source.columns; first += chunk_width) {
        const Index count = std::min(chunk_width, source.columns - first), row_count = std::min(lanes, end - i);
        for (Index r = 0; r < row_count; ++r) copy_row(source, i + r, first, count, chunks[r]);
        for_each_vector<T>(0, count, [&](auto slice) PDAVI_LAMBDA {
          Vec<T> square[lanes] = {};
          for (Index r = 0; r < row_count; ++r) square[r] = slice.load(chunks[r], center) - center;
          if (is_column_major) transpose(square);
          body(is_column_major ? first + slice.offset : i, is_column_major ? i : first + slice.offset, square);
        });
      }
    }
  });
}

template <class T>
struct ValueStrips : StripMatrix<T> {
  const Index column_count;

  ValueStrips(Index max_threads, const Matrix& values, T center, Scratch& scratch)
      : StripMatrix<T>(round_up(values.rows, kLanes<T>), values.columns, scratch), column_count(values.columns) {
    for_each_square(max_threads, values, center, [&](Index row, Index column, const Vec<T>* square) PDAVI_LAMBDA {
      const StripMatrix<T> strips = *this;
      for (Index r = 0; r < kLanes<T>; ++r) store(strips.get_address(row + r, column), square[r]);
    });
  }

  // Multiplies the masked tile buffer `kernel` by the rows from `first_row`, out to a full register tile of rows. Each
  // vector of the product goes to `finish(column, offset, sum)`. `offset` is its index in a StripMatrix of this width
  // and `row_count` rows.
  template <class Finish>
  void multiply_tile(const T* kernel, const Tile& tile, Index first_row, Index row_count, Finish finish) const {
    this->for_each_strip([&](Index column, auto vectors) __attribute__((noinline)) {
      constexpr Index lanes = kLanes<T>, stride = vectors * lanes;
      const T* values = this->get_address(first_row, column);
      const Index first_offset = column * row_count + tile.rows.first * stride;
      for (Index i = 0; i < tile.rows.count; i += kRegisterTileRows<T, vectors>) {
        const Index skipped = tile.is_diagonal() ? i : 0;
        multiply_register_tile<T, vectors, kTileStride<T>, 1>(
            tile.columns.count - skipped, kernel + i * kTileStride<T> + skipped, values + skipped * stride, lanes,
            stride, MultiplyAdd{}, [&](int r, int v, Vec<T> sum) PDAVI_LAMBDA {
              finish(column + v * lanes, first_offset + (i + r) * stride + v * lanes, sum);
            });
      }
    });
  }

  // Adds that product to the tile's rows of `sums`.
  void add_tile_product(const T* kernel, const Tile& tile, Index first_row, const StripMatrix<T>& sums) const {
    multiply_tile(kernel, tile, first_row, sums.row_count,
                  [data = sums.data](Index, Index offset, Vec<T> sum)
                      PDAVI_LAMBDA { store(data + offset, load(data + offset) + sum); });
  }
};

// (padded rows / lanes, columns, lanes), like the panels of PackedRows.
template <class T>
struct ValuePanels {
  const Index column_count;
  T* const data;

  ValuePanels(Index max_threads, const Matrix& values, Scratch& scratch)
      : column_count(values.columns), data(scratch.allocate<T>(round_up(values.rows, kLanes<T>) * column_count)) {
    for_each_square(max_threads, values, T(0), [&](Index row, Index column, Vec<T>* square) PDAVI_LAMBDA {
      transpose(square);
      for (Index c = 0; c < std::min<Index>(kLanes<T>, column_count - column); ++c)
        store(get_panel(row) + (column + c) * kLanes<T>, square[c]);
    });
  }

  T* get_panel(Index row) const { return get_panel_address(data, column_count, row); }
};

}  // namespace pdavi::PDAVI_ISA
