// Kernels of the distance, whose derivative by the squared distance is unbounded at 0, amplify the cancellation in
// ‖a‖² + ‖b‖² - 2a·b between close rows. Those pairs are recomputed from differences of the input rows.
#pragma once

#include "cpu/pairwise/packed_rows.h"

namespace pdavi::PDAVI_ISA {

template <class T>
struct ClosePair {
  std::uint16_t row, column;  // in the tile
  T coefficient;              // of the gradient, once it has been removed from the tile
};

// Calls `body(slice, difference)` for each vector of the scaled difference of two input rows, `column` minus `row`.
// `buffer` holds two rows.
template <class T, class Body>
PDAVI_INLINE void for_each_difference(const PackedRows<T>& rows, Index row, Index column, T* buffer, Body body) {
  const T *a = rows.inputs.read(row, buffer), *b = rows.inputs.read(column, buffer + rows.width);
  const T scale = T(rows.scale);
  for_each_vector<T>(0, rows.width,
                     [&](auto slice) PDAVI_LAMBDA { body(slice, (slice.load(b) - slice.load(a)) * scale); });
}

template <class T>
PDAVI_INLINE T compute_exact_squared_distance(const PackedRows<T>& rows, Index row, Index column, T* buffer) {
  Vec<T> squares{};
  for_each_difference(rows, row, column, buffer,
                      [&](auto, Vec<T> difference) PDAVI_LAMBDA { squares += difference * difference; });
  return sum_lanes(squares);
}

// A ratio of 1/32 bounds the relative error of a distance. The error of distance / σ also grows with the norms, so
// beyond norms of 4σ the ratio grows with their square, up to 1/4, where little is left to cancel.
template <class T>
T choose_close_pair_ratio(const PackedRows<T>& rows, double sigma) {
  const double scaled_sigma = sigma * rows.scale;
  const double excess = find_maximum(rows.squared_norms, rows.padded_row_count) / (16 * scaled_sigma * scaled_sigma);
  return T(excess > 1 ? std::min(excess, 8.0) : 1) / 32;
}

// Returns the fraction of a fixed sample of the domain's pairs whose squared distance is below
// `get_threshold(row, column)`.
template <class T, class GetThreshold>
double sample_pair_fraction(const PackedRows<T>& rows, const PairDomain& domain, Index sample_size, T* buffer,
                            GetThreshold get_threshold) {
  std::uint64_t state = 0;
  const auto draw_index = [&](Index count) {
    state = state * 6364136223846793005u + 1442695040888963407u;  // Knuth's linear congruential generator
    return Index(double(state >> 32) * 0x1p-32 * double(count));
  };
  Index count = 0;
  for (Index sample = 0; sample < sample_size; ++sample) {
    const Index row = draw_index(domain.row_count);
    const Index column = domain.get_column_offset() + draw_index(domain.column_count);
    count += row != column && compute_exact_squared_distance(rows, row, column, buffer) < get_threshold(row, column);
  }
  return double(count) / double(sample_size);
}

// Whether the direct form is estimated to cost less than recomputing the close pairs.
template <class T>
bool has_many_close_pairs(const PackedRows<T>& rows, const PairDomain& domain, T* buffer) {
  const Index sample_size = Index(std::clamp(double(domain.row_count) * domain.column_count / 256, 8.0, 1024.0));
  const double close_fraction = sample_pair_fraction(rows, domain, sample_size, buffer, [&](Index row, Index column) {
    return rows.close_pair_ratio * (rows.squared_norms[row] + rows.squared_norms[column]);
  });
  const double vector_count = double(rows.width) / kLanes<T>;
  const double close_pair_cycles = 80 + 6 * vector_count, direct_extra_cycles = 0.6 * vector_count;
  return close_fraction * close_pair_cycles > direct_extra_cycles;
}

// Replaces the squared distances of the tile's close pairs, above the diagonal, by exact ones. Lists those pairs in
// `pairs` and returns their number.
template <class T>
Index recompute_close_pairs(const PackedRows<T>& rows, const Tile& tile, T* distances, ClosePair<T>* pairs, T* buffer) {
  const T ratio = rows.close_pair_ratio, *column_norms = rows.squared_norms + tile.columns.first;
  const Index column_count = tile.columns.count;
  Index count = 0;
  for (Index i = tile.band_begin; i < tile.band_end; ++i) {
    const T* row = distances + i * kTileStride<T>;
    const T row_threshold = ratio * rows.squared_norms[tile.rows.first + i];
    const Index first_column = tile.is_diagonal() ? i + 1 : 0;
    for (Index j = first_column - first_column % kLanes<T>; j < column_count; j += kLanes<T>) {
      unsigned mask = compare_less(load(row + j), row_threshold + ratio * load(column_norms + j));
      for (; __builtin_expect(mask, 0); mask &= mask - 1)
        if (const Index column = j + __builtin_ctz(mask); column >= first_column && column < column_count)
          pairs[count++] = {std::uint16_t(i), std::uint16_t(column), 0};
    }
  }
  for (const ClosePair<T>* pair = pairs; pair < pairs + count; ++pair)
    distances[pair->row * kTileStride<T> + pair->column] =
        compute_exact_squared_distance(rows, tile.rows.first + pair->row, tile.columns.first + pair->column, buffer);
  return count;
}

}  // namespace pdavi::PDAVI_ISA
