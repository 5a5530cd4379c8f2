// The multi-block MMD's first launch, which computes everything that is independent of the bandwidths: the statistics
// between a band of rows and all rows, each layer's mean statistic, and the normalised weights.
#pragma once

#include "cuda/mmd_plan.h"
#include "cuda/moments.h"

namespace pdavi::cuda {
namespace {

constexpr Index kWeightBlocks = 2;  // one for each side

// The rows are spread over lanes and the columns over blocks, which keeps each multiprocessor's float64 work small.
template <class Element>
PDAVI_DEVICE void store_mean_term(const ConcatenatedRows<Element>& rows, const Layer& layer, bool is_dot_product,
                                  Index term, double* mean_terms) {
  constexpr int kColumnsPerStep = kBlockSize / kMomentLanes;
  const int first_row = get_index_in_group(kMomentLanes);
  const Index step = layer.mean_terms.size() * kColumnsPerStep;
  double total = 0;
  for (Index offset = (term - layer.mean_terms.begin) * kColumnsPerStep; offset < layer.columns.size();
       offset += step) {
    const Index column = layer.columns.begin + offset + threadIdx.x / kMomentLanes;
    ColumnMoments moments;
    double origin = 0;
    if (column < layer.columns.end) {
      origin = rows(0, column);
      moments.add_rows(MatrixRows<Element>{rows.x}, column, origin, first_row, kMomentLanes);
      moments.add_rows(MatrixRows<Element>{rows.y}, column, origin, first_row, kMomentLanes);
    }
    moments = {reduce_sum(kMomentLanes, moments.sum), reduce_sum(kMomentLanes, moments.square_sum)};
    if (first_row == 0)
      total += is_dot_product ? compute_mean_product(moments, rows.size(), origin)
                              : compute_mean_squared_difference(moments, rows.size(), moments, rows.size());
  }
  total = reduce_sum(kBlockSize, total);
  if (threadIdx.x == 0) mean_terms[term] = total;
}

// If a tile and its transpose are both in the band, the block of the upper one writes both.
template <class Element, class T>
PDAVI_DEVICE void store_tile(const ConcatenatedRows<Element>& rows, const Layer& layer, bool is_dot_product,
                             Index slice, Range band, Index tile, const MmdWorkspace<T>& workspace) {
  const Index tiles_per_row = workspace.padded_rows / kTileSize;
  const Index row_begin = band.begin + tile / tiles_per_row * kTileSize, other_begin = tile % tiles_per_row * kTileSize;
  if (other_begin >= band.begin && other_begin < row_begin) return;
  const Index slice_width = ceil_div(layer.columns.size(), layer.slices.size() * kPanelWidth) * kPanelWidth;
  const Index first_column = layer.columns.begin + (slice - layer.slices.begin) * slice_width;
  const Range columns{first_column, formulas::clamp_max(first_column + slice_width, layer.columns.end)};
  const T statistic = compute_tile_statistic(rows, row_begin, rows, other_begin, columns, is_dot_product);
  const Index i = row_begin + get_tile_row(), j = other_begin + get_tile_column();
  workspace.get_statistic(slice, i - band.begin, j) = statistic;
  if (other_begin > row_begin && other_begin < band.end) workspace.get_statistic(slice, j - band.begin, i) = statistic;
}

// An entry's blocks are those of the weights, then of the mean terms, then of the tiles.
struct StatisticsGrid {
  Index first_tile_block, tiles_per_slice, blocks_per_entry;
};

// Only the first band computes the weights and the mean terms.
template <class Element>
PDAVI_KERNEL(3)
compute_statistics_kernel(MmdEstimator estimator, const __grid_constant__ LayerArray layers, bool is_dot_product,
                          Range band, StatisticsGrid grid, MmdWorkspace<Accumulator<Element>> workspaces) {
  const BatchedBlockIndex index(grid.blocks_per_entry);
  const Matrix x = estimator.x.get_batch_entry(index.entry), y = estimator.y.get_batch_entry(index.entry);
  const ConcatenatedRows<Element> rows{x, y};
  const auto workspace = workspaces.get_batch_entry(index.entry);
  Index layer = 0;
  if (index.block >= grid.first_tile_block) {
    const Index tile = index.block - grid.first_tile_block, slice = tile / grid.tiles_per_slice;
    while (slice >= layers[layer].slices.end) ++layer;
    store_tile(rows, layers[layer], is_dot_product, slice, band, tile % grid.tiles_per_slice, workspace);
  } else if (index.block >= kWeightBlocks) {
    const Index term = index.block - kWeightBlocks;
    while (term >= layers[layer].mean_terms.end) ++layer;
    store_mean_term(rows, layers[layer], is_dot_product, term, workspace.mean_terms);
  } else {
    estimator.normalize_weights(index.entry, index.block, kBlockSize, workspace.weights, workspace.sides);
  }
}

template <class Element>
void launch_statistics(Index stream, const MmdEstimator& estimator, const MmdPlan<Accumulator<Element>>& plan,
                       const LayerArray& layers, bool is_dot_product, Range band) {
  StatisticsGrid grid;
  grid.first_tile_block = band.begin == 0 ? kWeightBlocks + plan.layers.back().mean_terms.end : 0;
  grid.tiles_per_slice = ceil_div(band.size(), kTileSize) * (plan.workspace.padded_rows / kTileSize);
  grid.blocks_per_entry = grid.first_tile_block + plan.layers.back().slices.end * grid.tiles_per_slice;
  launch_kernel(compute_statistics_kernel<Element>, estimator.x.batch_size * grid.blocks_per_entry, stream, estimator,
                layers, is_dot_product, band, grid, plan.workspace);
}

}  // namespace
}  // namespace pdavi::cuda
