// Evaluates a joint kernel on tiles, one row group at a time so that the elementwise passes stay in the L1 cache.
#pragma once

#include "cpu/pairwise/close_pairs.h"
#include "cpu/pairwise/joint_kernel.h"
#include "cpu/pairwise/tile_buffers.h"

namespace pdavi::PDAVI_ISA {

// One worker's memory for one layer.
template <class T>
struct LayerWorkspace {
  T* tile;          // the statistics, which evaluation replaces by coefficients or, without those, by values
  T* group_values;  // one row group
  ClosePair<T>* close_pairs;
  Index close_pair_count;
  T* row_buffer;  // two input rows
};

struct EvaluationOptions {
  double shift = 0;  // subtracted from each value, after it is rounded to T
  bool include_diagonal = true;
  bool with_coefficients = false;
};

template <class T>
class KernelEvaluator {
 public:
  const JointKernel<T>& kernel;
  const int thread_count;

  KernelEvaluator(const JointKernel<T>& kernel, int thread_count, const EvaluationOptions& options, Scratch& scratch);

  LayerWorkspace<T>& get_workspace(int worker, Index layer = 0) const { return workspaces_[worker][layer]; }

  void compute_statistics(int worker, const Tile& tile) const;

  // After `compute_statistics`, returns the group's values and leaves each layer's coefficients of the joint kernel in
  // its tile. Both are masked as in `mask_row_group`. Without coefficients the values are in the first layer's tile.
  T* evaluate_row_group(int worker, const Tile& tile, const RowGroup& group) const;

  // Calls `body(group, values)` for each row group.
  template <class Body>
  void evaluate_tile(int worker, const Tile& tile, Body body) const {
    compute_statistics(worker, tile);
    tile.for_each_row_group<T>([&](const RowGroup& group) { body(group, evaluate_row_group(worker, tile, group)); });
  }

  // Multiplies the coefficients of tile row `row` of `group` by `get_weights(j)`, for each vector of columns from j.
  template <class GetWeights>
  PDAVI_INLINE void apply_weights(int worker, const RowGroup& group, Index row, GetWeights get_weights) const {
    const Index first_column = group.first_column, column_end = group.column_end;
    for (std::size_t layer = 0; layer < kernel.layers.size(); ++layer) {
      T* coefficients = get_workspace(worker, layer).tile + row * kTileStride<T>;
      for (Index j = first_column; j < column_end; j += kLanes<T>)
        store(coefficients + j, load(coefficients + j) * get_weights(j));
    }
  }

 private:
  void multiply_layers(int worker, const RowGroup& group, T* values) const;

  const EvaluationOptions options_;
  const PerWorker<LayerWorkspace<T>> workspaces_;
};

}  // namespace pdavi::PDAVI_ISA
