// The gradient of a small set's rows from one coefficient per pair, in register tiles of 4 rows by 4 columns.
#pragma once

#include "cuda/small_set_statistics.h"

namespace pdavi::cuda {

enum class GradientForm {
  difference,        // Σ_j c_ij (b_j - a_i), at two instructions per term
  centered_product,  // Σ_j c_ij (b_j - b_0) - (Σ_j c_ij) (a_i - b_0), at one
  product,           // Σ_j c_ij b_j, for a kernel of dot products
};

// The terms of `centered_product`, and so its rounding error, exceed those of `difference` by at most twice the ratio
// of the largest distance to the smallest nonzero one. This is the limit on the square of that ratio.
constexpr float kMaxSquaredDistanceRatio = 64;

// The whole block calls this.
template <class Tile>
PDAVI_DEVICE GradientForm select_gradient_form(const Tile& tile, const typename Tile::Values& statistics,
                                               bool is_dot_product) {
  if (is_dot_product) return GradientForm::product;
  float smallest = INFINITY, largest = 0;
  tile.for_each_pair([&](int pair, int, int, bool) {
    if (statistics[pair] > 0) smallest = fmin(smallest, statistics[pair]);  // equal rows have the coefficient 0
    largest = fmax(largest, statistics[pair]);
  });
  smallest = reduce_min(kBlockSize, smallest);
  largest = reduce_max(kBlockSize, largest);
  return largest < kMaxSquaredDistanceRatio * smallest ? GradientForm::centered_product : GradientForm::difference;
}

using GradientFragment = Fragment<kVectorSize>;

// Stores the coefficients as `panel(other, row)`, or if `transposed` as `panel(row, other)`. Returns, for each row of
// the thread's GradientFragment, the sum over the first `term_count` rows of `panel`. The whole block calls this.
template <class Tile>
PDAVI_DEVICE FloatVector stage_coefficients(const Tile& tile, const typename Tile::Values& coefficients,
                                            bool transposed, int term_count, SetPanel& panel) {
  constexpr int kLanesPerSum = kBlockSize / kMaxSetRows;
  __shared__ FloatVector sums[kMaxSetRows / kVectorSize];
  __syncthreads();
  tile.for_each_pair([&](int pair, int row, int other, bool is_mirrored) {
    if (is_mirrored || !transposed) panel(other, row) = coefficients[pair];
    if (is_mirrored || transposed) panel(row, other) = coefficients[pair];
  });
  __syncthreads();
  const int column = threadIdx.x / kLanesPerSum;
  float sum = 0;
#pragma unroll 4
  for (int j = get_index_in_group(kLanesPerSum); j < term_count; j += kLanesPerSum) sum += panel(j, column);
  sum = reduce_sum(kLanesPerSum, sum);
  if (get_index_in_group(kLanesPerSum) == 0) sums[column / kVectorSize][column % kVectorSize] = sum;
  __syncthreads();
  return sums[get_grid_row()];
}

// Returns Σ_j `coefficient_panel`(j, row) · `other_panel`(j, column), less `rows` in each term if kSubtract.
template <bool kSubtract>
PDAVI_DEVICE GradientFragment accumulate_chunk_gradient(const SetPanel& coefficient_panel, const SetPanel& other_panel,
                                                        int other_count, const GradientFragment& rows) {
  GradientFragment sums{};
#pragma unroll 4
  for (int j = 0; j < other_count; ++j) {
    const FloatVector coefficients = coefficient_panel.vectors[j][get_grid_row()];
    const FloatVector other = other_panel.vectors[j][get_grid_column()];
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
#pragma unroll
      for (int k = 0; k < kVectorSize; ++k)
        sums.rows[i][k] += coefficients[i] * (kSubtract ? other[k] - rows.rows[i][k] : other[k]);
    }
  }
  return sums;
}

// Subtracts `factors[i] · get_vector(i)` from row i of `fragment`.
template <class GetVector>
PDAVI_DEVICE void subtract_rows(GradientFragment& fragment, FloatVector factors, GetVector get_vector) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
#pragma unroll
    for (int k = 0; k < kVectorSize; ++k) fragment.rows[i][k] -= factors[i] * get_vector(i)[k];
  }
}

// Stores the gradient of `rows` in `result`. If `transposed`, the tile's rows are `others` and its other rows are
// `rows`. The whole block calls this.
template <class Tile>
PDAVI_DEVICE void store_set_gradient(const Tile& tile, const typename Tile::Values& coefficients, bool transposed,
                                     GradientForm form, const SetRows& rows, const SetRows& others,
                                     SetPanel (&panels)[2], const Matrix& result) {
  const int width = rows.width;
  const DType dtype = rows.dtype;
  const bool is_centered = form == GradientForm::centered_product;
  SetPanel &other_panel = panels[0], &coefficient_panel = panels[1];
  const FloatVector coefficient_sums =
      stage_coefficients(tile, coefficients, transposed, others.count, coefficient_panel);
  RawFragment<kVectorSize> next_others{};
  RawFragment<1> next_origin{};  // stays 0 unless `is_centered`
  // The first iteration only prefetches.
  for (int begin = -kChunkWidth; begin < width; begin += kChunkWidth) {
    GradientFragment fragment{};
    if (begin >= 0) {
      RawFragment<kVectorSize> raw_rows{};
      if (!Tile::kIsSymmetric) raw_rows = rows.load_fragment<kVectorSize>(begin);
      const FloatVector origin = next_origin.convert(dtype).rows[0];
      const auto center_fragment = [&](const RawFragment<kVectorSize>& raw) {
        fragment = raw.convert(dtype);
        subtract_rows(fragment, {1, 1, 1, 1}, [&](int) { return origin; });
      };
      center_fragment(next_others);
      __syncthreads();
      fragment.store_to_panel(other_panel);
      __syncthreads();
      if (!Tile::kIsSymmetric) center_fragment(raw_rows);
    }
    if (begin + kChunkWidth < width) {
      next_others = others.load_fragment<kVectorSize>(begin + kChunkWidth);
      if (is_centered) next_origin = others.load_fragment<1>(begin + kChunkWidth, 0);
    }
    if (begin < 0 || GradientFragment::get_first_row() >= rows.count) continue;
    GradientFragment sums =
        form == GradientForm::difference
            ? accumulate_chunk_gradient<true>(coefficient_panel, other_panel, others.count, fragment)
            : accumulate_chunk_gradient<false>(coefficient_panel, other_panel, others.count, fragment);
    if (is_centered) subtract_rows(sums, coefficient_sums, [&](int i) { return fragment.rows[i]; });
    sums.store_to_matrix(result, begin);
  }
}

}  // namespace pdavi::cuda
