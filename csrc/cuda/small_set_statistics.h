// The statistics of all pairs of a small set, in register tiles. Squared distances come from direct differences.
#pragma once

#include "cuda/small_set_chunks.h"

namespace pdavi::cuda {

// A thread's pairs: kSize rows by kSize other rows, each kThreadGridSize apart. If kIsSymmetric both are rows of one
// set, and only the tile's upper triangle is computed.
template <int kTileSize, bool kSymmetric>
struct RegisterTile {
  static constexpr int kSize = kTileSize, kMaxRows = kSize * kThreadGridSize;
  static constexpr bool kIsSymmetric = kSymmetric;
  static constexpr int kPairCount = kSymmetric ? kSize * (kSize + 1) / 2 : kSize * kSize;
  using Values = Vector<float, kPairCount>;

  int row_count, other_count;

  static PDAVI_DEVICE int get_row(int i) { return get_grid_row() + i * kThreadGridSize; }
  static PDAVI_DEVICE int get_other(int j) { return get_grid_column() + j * kThreadGridSize; }

  // Calls `body(pair, i, j)` for every position of the tile, where `pair` is its index in `Values`.
  template <class Body>
  static PDAVI_DEVICE void for_each_position(Body body) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        if (!kSymmetric || i <= j) body(i + (kSymmetric ? j * (j + 1) / 2 : j * kSize), i, j);
    }
  }

  // Calls `body(pair, row, other, is_mirrored)` for the pairs that exist. A mirrored pair also represents its
  // transpose.
  template <class Body>
  PDAVI_DEVICE void for_each_pair(Body body) const {
    for_each_position([&](int pair, int i, int j) {
      if (get_row(i) < row_count && get_other(j) < other_count)
        body(pair, get_row(i), get_other(j), kSymmetric && i != j);
    });
  }

  // Returns the mean over all pairs of the set. The whole block calls this.
  PDAVI_DEVICE double compute_mean(const Values& values) const {
    const float weight = 1.f / kPairCount / 2;  // keeps the thread's sum from overflowing
    float sum = 0;
    for_each_pair([&](int pair, int, int, bool is_mirrored) { sum += (is_mirrored ? 2 : 1) * weight * values[pair]; });
    return reduce_sum(kBlockSize, double(sum)) / (double(weight) * row_count * other_count);
  }
};

// Calls `body` with the smallest RegisterTile that covers `row_count` × `other_count` pairs.
template <bool kSymmetric, class Body>
void dispatch_register_tile(Index row_count, Index other_count, Body body) {
  using SmallTile = RegisterTile<2, kSymmetric>;
  using LargeTile = RegisterTile<kMaxSetRows / kThreadGridSize, kSymmetric>;
  if (std::max(row_count, other_count) <= SmallTile::kMaxRows) body(SmallTile{int(row_count), int(other_count)});
  else body(LargeTile{int(row_count), int(other_count)});
}

// Adds the statistics over the first `vector_count` vectors of the panels to `statistics`.
template <class Tile, bool kDotProduct>
PDAVI_DEVICE void accumulate_chunk_statistics(const SetPanel& row_panel, const SetPanel& other_panel, int vector_count,
                                              typename Tile::Values& statistics) {
  typename Tile::Values partial_sums{};
#pragma unroll 2
  for (int vector = 0; vector < vector_count; ++vector) {
    FloatVector rows[Tile::kSize], others[Tile::kSize];
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) {
      rows[i] = row_panel.vectors[Tile::get_row(i)][vector];
      others[i] = other_panel.vectors[Tile::get_other(i)][vector];
    }
    Tile::for_each_position([&](int pair, int i, int j) {
#pragma unroll
      for (int k = 0; k < kVectorSize; ++k) {
        const float a = rows[i][k], b = others[j][k];
        partial_sums[pair] += kDotProduct ? a * b : (a - b) * (a - b);
      }
    });
  }
#pragma unroll
  for (int pair = 0; pair < Tile::kPairCount; ++pair) statistics[pair] += partial_sums[pair];
}

// The whole block calls this. Each chunk is prefetched into registers during the arithmetic on the previous one.
template <class Tile>
PDAVI_DEVICE typename Tile::Values compute_set_statistics(const SetRows& rows, const SetRows& others,
                                                          bool is_dot_product, SetPanel (&panels)[2]) {
  const int width = rows.width;
  SetPanel &row_panel = panels[0], &other_panel = panels[Tile::kIsSymmetric ? 0 : 1];
  typename Tile::Values statistics{};
  RawFragment<Tile::kSize> next_rows{}, next_others{};
  // The first iteration only prefetches.
  for (int begin = -kChunkWidth; begin < width; begin += kChunkWidth) {
    if (begin >= 0) {
      __syncthreads();
      next_rows.convert(rows.dtype).store_to_panel(row_panel);
      if (!Tile::kIsSymmetric) next_others.convert(rows.dtype).store_to_panel(other_panel);
      __syncthreads();
    }
    if (begin + kChunkWidth < width) {
      next_rows = rows.load_fragment<Tile::kSize>(begin + kChunkWidth);
      if (!Tile::kIsSymmetric) next_others = others.load_fragment<Tile::kSize>(begin + kChunkWidth);
    }
    if (begin < 0) continue;
    const int vector_count = int(ceil_div(formulas::clamp_max(width - begin, +kChunkWidth), kVectorSize));
    if (is_dot_product) accumulate_chunk_statistics<Tile, true>(row_panel, other_panel, vector_count, statistics);
    else accumulate_chunk_statistics<Tile, false>(row_panel, other_panel, vector_count, statistics);
  }
  return statistics;
}

}  // namespace pdavi::cuda
