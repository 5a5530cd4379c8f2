#include "cpu/pairwise/kernel_evaluator.h"

#include "cpu/pairwise/pair_statistics.h"

namespace pdavi::PDAVI_ISA {

template <class T>
KernelEvaluator<T>::KernelEvaluator(const JointKernel<T>& kernel, int thread_count, const EvaluationOptions& options,
                                    Scratch& scratch)
    : kernel(kernel),
      thread_count(thread_count),
      options_(options),
      workspaces_(scratch, thread_count, kernel.layers.size()) {
  for (std::size_t layer = 0; layer < kernel.layers.size(); ++layer) {
    const PackedRows<T>& rows = kernel.layers[layer].rows;
    const bool has_close_pairs = rows.close_pair_ratio != 0;
    const PerWorker<T> tiles(scratch, thread_count, kTileElements<T> + kLanes<T> * kTileStride<T>);
    const PerWorker<ClosePair<T>> close_pairs(scratch, thread_count, has_close_pairs ? kTileSide<T> * kTileSide<T> : 0);
    const PerWorker<T> row_buffers(scratch, thread_count, has_close_pairs ? 2 * rows.width : 0);
    for (int worker = 0; worker < thread_count; ++worker)
      get_workspace(worker, layer) = {tiles[worker], tiles[worker] + kTileElements<T>, close_pairs[worker], 0,
                                      row_buffers[worker]};
  }
}

template <class T>
void KernelEvaluator<T>::compute_statistics(int worker, const Tile& tile) const {
  for (std::size_t layer = 0; layer < kernel.layers.size(); ++layer) {
    const PackedRows<T>& rows = kernel.layers[layer].rows;
    LayerWorkspace<T>& workspace = get_workspace(worker, layer);
    compute_pair_statistics(rows, tile, workspace.tile);
    if (rows.close_pair_ratio != 0)
      workspace.close_pair_count =
          recompute_close_pairs(rows, tile, workspace.tile, workspace.close_pairs, workspace.row_buffer);
  }
}

template <class T>
T* KernelEvaluator<T>::evaluate_row_group(int worker, const Tile& tile, const RowGroup& group) const {
  const Index layer_count = Index(kernel.layers.size()), offset = group.first_row * kTileStride<T>;
  const bool with_coefficients = options_.with_coefficients;
  T* values = with_coefficients ? get_workspace(worker).group_values : get_workspace(worker).tile + offset;
  for (Index layer = 0; layer < layer_count; ++layer) {
    const LayerWorkspace<T>& workspace = get_workspace(worker, layer);
    kernel.layers[layer].mixture.evaluate(group, workspace.tile + offset, layer_count == 1 ? T(options_.shift) : 0,
                                          layer == 0 ? values : workspace.group_values,
                                          with_coefficients ? workspace.tile + offset : nullptr);
  }
  if (layer_count > 1) multiply_layers(worker, group, values);
  mask_row_group(tile, group, options_.include_diagonal, values);
  // A radial kernel's diagonal adds no gradient, and its large coefficient would cause cancellation in the row sum.
  for (Index layer = 0; with_coefficients && layer < layer_count; ++layer)
    mask_row_group(tile, group, options_.include_diagonal && kernel.is_dot_product(),
                   get_workspace(worker, layer).tile + offset);
  return values;
}

// `values` holds the first layer's, and receives the product. The product rule is applied one layer at a time.
template <class T>
void KernelEvaluator<T>::multiply_layers(int worker, const RowGroup& group, T* values) const {
  const Index layer_count = Index(kernel.layers.size());
  for (Index layer = 1; layer < layer_count; ++layer) {
    const T shift = layer + 1 == layer_count ? T(options_.shift) : 0;
    for (Index r = 0; r < group.row_count; ++r) {
      T* product = values + r * kTileStride<T>;
      const T* factors = get_workspace(worker, layer).group_values + r * kTileStride<T>;
      const auto multiply_row = [&, begin = group.first_column, end = group.column_end](T* row, const T* by, T less) {
        for (Index j = begin; j < end; j += kLanes<T>) store(row + j, load(row + j) * load(by + j) - less);
      };
      for (Index other = 0; options_.with_coefficients && other <= layer; ++other)
        multiply_row(get_workspace(worker, other).tile + (group.first_row + r) * kTileStride<T>,
                     other == layer ? product : factors, 0);
      multiply_row(product, factors, shift);
    }
  }
}

template class KernelEvaluator<float>;
template class KernelEvaluator<double>;

}  // namespace pdavi::PDAVI_ISA
