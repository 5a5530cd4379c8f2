// The rows' gradient of kernel products and forms, whose pair weights are dot products of rows of `left` and `right`.
#include "cpu/operations.h"
#include "cpu/pairwise/batches.h"
#include "cpu/pairwise/gradient_traversal.h"
#include "cpu/pairwise/precision.h"
#include "cpu/pairwise/value_columns.h"

namespace pdavi::PDAVI_ISA {
namespace {

// Multiplies the row group's coefficients by its weights. The tile starts at rows `first_row` of `left` and
// `first_column` of `right`.
template <class T>
void apply_dot_product_weights(const KernelEvaluator<T>& evaluator, int worker, const RowGroup& group,
                               const ValuePanels<T>& left, Index first_row, const ValuePanels<T>& right,
                               Index first_column) {
  constexpr Index lanes = kLanes<T>, stride = kTileStride<T>;
  alignas(64) T weights[lanes * stride];
  const Index depth = left.column_count;
  for (Index j = group.first_column; j < group.column_end; j += kProductVectors * lanes) {
    dispatch_vector_count<T>(group.column_end - j, [&](auto vectors) PDAVI_LAMBDA {
      for (Index i = 0; i < group.row_count; i += kRegisterTileRows<T, vectors>)
        multiply_register_tile<T, vectors, 1, lanes>(
            depth, left.get_panel(first_row + group.first_row + i), right.get_panel(first_column + j), depth * lanes,
            lanes, MultiplyAdd{},
            [&](int r, int v, Vec<T> sum) PDAVI_LAMBDA { store(weights + (i + r) * stride + j + v * lanes, sum); });
    });
  }
  for (Index r = 0; r < group.row_count; ++r)
    evaluator.apply_weights(worker, group, group.first_row + r,
                            [&](Index j) PDAVI_LAMBDA { return load(weights + r * stride + j); });
}

// Returns whether T was precise enough.
template <class T>
bool compute_gradients(Index max_threads, const KernelSumBackwardInputs& inputs, Index entry, Out grad_x, Out grad_y) {
  Scratch scratch;
  const Matrix x = inputs.x.get_batch_entry(entry), y = inputs.y.get_batch_entry(entry);
  const PairDomain domain = inputs.band.empty()
                                ? PairDomain::make_rectangular<T>(x, y)
                                : PairDomain::make_symmetric(x, y).select_band(inputs.band[0], inputs.band[1]);
  const JointKernel<T> kernel(
      max_threads, x, y, domain,
      KernelParameters(inputs.kinds, inputs.sigmas, entry).split_layers(inputs.widths, inputs.counts),
      kPanels | kStrips, scratch);
  // The weights of a form sum to 0, and rows that are not centred then cancel.
  if (domain.is_symmetric && kernel.is_dot_product() && is_nearly_constant(kernel)) return false;
  const ValuePanels<T> left(max_threads, inputs.left.get_batch_entry(entry), scratch);
  const ValuePanels<T> right(max_threads, inputs.right.get_batch_entry(entry), scratch);
  const TileGrid<T> grid(max_threads, domain, 3 * x.columns + left.column_count);
  const KernelEvaluator<T> evaluator(kernel, grid.thread_count, {0, inputs.biased, true}, scratch);

  GradientTraversal<T> traversal(max_threads, grid, scratch);
  traversal.add_output(evaluator, domain.is_symmetric ? 2 : 1, grad_x.get_batch_entry(entry),
                       grad_y.get_batch_entry(entry));
  traversal.run([&](int worker, const Tile& tile) {
    evaluator.evaluate_tile(worker, tile, [&](const RowGroup& group, const T*) {
      apply_dot_product_weights(evaluator, worker, group, left, tile.rows.first, right,
                                tile.columns.first - domain.get_column_offset());
    });
    return 0.0;
  });
  return true;
}

}  // namespace

void kernel_sum_backward(Index max_threads, const KernelSumBackwardInputs& inputs, Out grad_x, Out grad_y) {
  advise_huge_pages(grad_x);
  advise_huge_pages(grad_y);
  for_each_batch_entry(max_threads, inputs.x, inputs.y, [&](Index entry, Index entry_threads) {
    run_with_double_fallback(inputs.x, [&](auto zero) {
      return compute_gradients<decltype(zero)>(entry_threads, inputs, entry, grad_x, grad_y);
    });
  });
}

}  // namespace pdavi::PDAVI_ISA
