// The traversal of every call that computes gradients of rows. The calls differ only in the pairs' weights w.
#pragma once

#include "cpu/pairwise/gradient_accumulator.h"

namespace pdavi::PDAVI_ISA {

template <class T>
class GradientTraversal {
 public:
  GradientTraversal(Index max_threads, const TileGrid<T>& grid, Scratch& scratch)
      : max_threads_(max_threads), grid_(grid), scratch_(scratch) {}

  // The gradient of Σ wᵢⱼ k(i, j) over the visited pairs, with half of the diagonal, times `factor`, goes to `grad_x`
  // and `grad_y`.
  void add_output(const KernelEvaluator<T>& evaluator, double factor, Out grad_x, Out grad_y) {
    for (std::size_t layer = 0; layer < evaluator.kernel.layers.size(); ++layer)
      outputs_.push_back({{max_threads_, evaluator, Index(layer), scratch_},
                          factor,
                          evaluator.kernel.domain.y_offset,
                          grad_x,
                          grad_y});
  }

  // `compute_tile(worker, tile)` leaves the coefficients times w in the evaluators' tiles, and returns the tile's part
  // of any sum that is computed in the same pass. The result is that sum.
  template <class ComputeTile>
  double run(ComputeTile compute_tile) const {
    double* totals = scratch_.allocate_zeros<double>(grid_.count_row_blocks());
    grid_.for_each_tile(scratch_, [&](int worker, const Tile& tile) {
      const double total = compute_tile(worker, tile);
      for (const Output& output : outputs_) output.accumulator.prepare_tile(worker, tile);
      tile.run_in_order([&](const RowBlock&, bool is_transposed) {
        if (!is_transposed) totals[grid_.get_row_block_index(tile)] += total;
        for (const Output& output : outputs_) output.accumulator.add_tile(worker, tile, is_transposed);
      });
    });
    for (const Output& output : outputs_) {
      output.accumulator.write_gradient(0, output.factor, output.grad_x);
      output.accumulator.write_gradient(output.y_offset, output.factor, output.grad_y);
    }
    return std::accumulate(totals, totals + grid_.count_row_blocks(), 0.0);
  }

 private:
  struct Output {
    GradientAccumulator<T> accumulator;
    double factor;
    Index y_offset;
    Matrix grad_x, grad_y;
  };

  const Index max_threads_;
  const TileGrid<T>& grid_;
  Scratch& scratch_;
  std::vector<Output> outputs_;
};

}  // namespace pdavi::PDAVI_ISA
