// The layout of the right operand of a product with a tile buffer.
#pragma once

#include "cpu/memory.h"
#include "cpu/register_tile.h"

namespace pdavi::PDAVI_ISA {

// Vertical strips, each row-major and as wide as a register tile, so that a tile's rows of one strip are contiguous and
// stay in the L1 cache. The last strip is only as many vectors wide as it needs.
template <class T>
struct StripMatrix {
  static constexpr Index kStripWidth = kProductVectors * kLanes<T>;
  T* data = nullptr;
  Index row_count = 0, padded_width = 0;

  StripMatrix() = default;
  StripMatrix(Index row_count, Index width, Scratch& scratch)
      : data(scratch.allocate<T>(row_count * round_up(width, kLanes<T>))),
        row_count(row_count),
        padded_width(round_up(width, kLanes<T>)) {}

  PDAVI_INLINE T* get_address(Index row, Index column) const {
    const Index offset = Index(std::size_t(column) % kStripWidth), strip = column - offset;
    return data + strip * row_count + row * std::min(kStripWidth, padded_width - strip) + offset;
  }

  // Calls `body(first column, vectors)` for each strip, with its width in vectors as a constant.
  template <class Body>
  PDAVI_INLINE void for_each_strip(Body body) const {
    for (Index column = 0; column < padded_width; column += kStripWidth)
      dispatch_vector_count<T>(padded_width - column, [&](auto vectors) PDAVI_LAMBDA { body(column, vectors); });
  }

  void clear() const { std::fill_n(data, row_count * padded_width, T(0)); }

  // Copies `count` rows from row-major `source`, whose rows are padded to full vectors.
  void set_rows(Index first_row, Index count, const T* source, Index stride) const {
    for_each_strip([&](Index column, auto vectors) PDAVI_LAMBDA {
      T* destination = get_address(first_row, column);
      for (Index r = 0; r < count; ++r) {
        PDAVI_UNROLL for (int v = 0; v < decltype(vectors)::value; ++v)
          store(destination + (r * vectors + v) * kLanes<T>, load(source + r * stride + column + v * kLanes<T>));
      }
    });
  }
};

}  // namespace pdavi::PDAVI_ISA
