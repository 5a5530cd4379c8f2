// The partition of the multi-block MMD's work, and the workspace that its first launch fills for its second.
#pragma once

#include <vector>

#include "cuda/mmd_estimator.h"
#include "cuda/pair_gradient.h"
#include "cuda/pair_tiles.h"

namespace pdavi::cuda {

// A layer's range of each index that runs over all layers.
struct Layer {
  Range columns, kernels;
  Range slices;      // of the columns; each gives a partial statistic of every pair
  Range mean_terms;  // partial sums of the mean statistic
  Range stripes;     // of kBlockSize columns of the gradient
};

using LayerArray = ArgumentArray<Layer, 16>;

constexpr int kMomentLanes = 8;  // threads that share the rows of one column's moments
// Rows whose kernel values with one other row a thread sums at a time.
template <class T>
constexpr int kSumRows = 32 / sizeof(T);

// The arrays of one entry of the batch.
template <class T>
struct MmdWorkspace {
  Index band_rows, padded_rows;  // multiples of kTileSize
  Index entry_bytes;
  SideNormalization* sides;
  ReferenceValues<T>* reference;
  double* mean_terms;
  double* partial_sums;  // (bands, summing blocks)
  T* weights;            // (padded rows)
  T* statistics;         // (slices, band rows, padded rows)

  // Returns the workspace that is `entry` entries after this one.
  PDAVI_DEVICE MmdWorkspace get_batch_entry(Index entry) const {
    const auto advance = [&](auto* array) {
      return reinterpret_cast<decltype(array)>(reinterpret_cast<char*>(array) + entry * entry_bytes);
    };
    return {band_rows,           padded_rows,           entry_bytes,      advance(sides),     advance(reference),
            advance(mean_terms), advance(partial_sums), advance(weights), advance(statistics)};
  }

  PDAVI_DEVICE T& get_statistic(Index slice, Index row_in_band, Index other) const {
    return statistics[(slice * band_rows + row_in_band) * padded_rows + other];
  }
};

// A band is a range of the concatenated rows, whose statistics with all rows are in the workspace at one time.
template <class T>
class MmdPlan {
 public:
  std::vector<Layer> layers;
  MmdWorkspace<T> workspace;
  Index band_count, summing_blocks;  // the latter for each band of each entry

  explicit MmdPlan(const MmdInputs& inputs) : with_gradient_(inputs.with_gradient) {
    const Index row_count = inputs.x.rows + inputs.y.rows, tile_count = ceil_div(row_count, kTileSize);
    const Index batch_size = inputs.x.batch_size;
    const Index max_slices = std::clamp<Index>(kTargetBlockCount / batch_size / tile_count / tile_count, 1, kMaxSlices);
    Layer layer{};
    const auto advance = [](Range& range, Index size) { range = {range.end, range.end + size}; };
    for (std::size_t index = 0; index < inputs.widths.size(); ++index) {
      const Index width = inputs.widths[index];
      advance(layer.columns, width);
      advance(layer.kernels, inputs.counts[index]);
      advance(layer.slices, std::clamp<Index>(ceil_div(width, kMinSliceWidth), 1, max_slices));
      advance(layer.mean_terms, std::min(ceil_div(width, kBlockSize / kMomentLanes), kMaxMeanTerms));
      advance(layer.stripes, ceil_div(width, kBlockSize));
      layers.push_back(layer);
    }
    workspace.padded_rows = tile_count * kTileSize;
    const Index cached_rows = kBandElements / layer.slices.end / workspace.padded_rows / kTileSize * kTileSize;
    workspace.band_rows = std::min(workspace.padded_rows, std::max(cached_rows, kMinBandRows));
    if (batch_size > 1) workspace.band_rows = std::min(workspace.band_rows, kMaxBatchedBandRows);
    band_count = ceil_div(row_count, workspace.band_rows);
    summing_blocks = row_count <= kMaxRowsForOneSum ? 1 : ceil_div(workspace.band_rows, kWarpsPerBlock * kSumRows<T>);
    workspace.entry_bytes = assign_addresses(nullptr);
    memory_ = allocate_device_memory(batch_size * workspace.entry_bytes);
    assign_addresses(memory_.get());
  }

  // Returns the second launch's blocks for each entry, for a band of `row_count` rows.
  Index count_evaluation_blocks(Index row_count) const {
    return summing_blocks + (with_gradient_ ? ceil_div(row_count, kGradientRows) * layers.back().stripes.end : 0);
  }

 private:
  // Few rows give few tiles, so wide rows are sliced until there are about this many blocks. Half exit immediately.
  static constexpr Index kTargetBlockCount = 1024, kMinSliceWidth = 4 * kPanelWidth;
  // Every block of the second launch sums a layer's slices and mean terms itself.
  static constexpr Index kMaxSlices = 16, kMaxMeanTerms = 2 * kWarpSize;
  // A band's statistics fit in the L2 cache, unless the band would then give the gradient too few blocks.
  static constexpr Index kBandElements = 1 << 22, kMinBandRows = 256;
  // Up to this size one block sums all pairs. Beyond it, that block would outlast the gradient by more than a launch.
  static constexpr Index kMaxRowsForOneSum = 640;
  // Bounds a batch's workspace per input row. It is a constant, so that the launch count is independent of the batch.
  static constexpr Index kMaxBatchedBandRows = kMaxRowsForOneSum;

  // All arrays share one allocation, because each allocation is a call into Python. Returns the size of an entry.
  Index assign_addresses(void* memory) {
    Index byte_count = 0;
    const auto assign = [&](auto*& array, Index count) {
      array = reinterpret_cast<std::decay_t<decltype(array)>>(reinterpret_cast<std::uintptr_t>(memory) + byte_count);
      byte_count += ceil_div(count * Index(sizeof *array), 128) * 128;
    };
    assign(workspace.sides, 2);
    assign(workspace.reference, 1);
    assign(workspace.mean_terms, layers.back().mean_terms.end);
    assign(workspace.partial_sums, band_count * summing_blocks);
    assign(workspace.weights, workspace.padded_rows);
    assign(workspace.statistics, layers.back().slices.end * workspace.band_rows * workspace.padded_rows);
    return byte_count;
  }

  bool with_gradient_;
  std::shared_ptr<void> memory_;
};

}  // namespace pdavi::cuda
