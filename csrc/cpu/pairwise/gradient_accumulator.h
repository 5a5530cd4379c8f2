// The second matrix product of the pairwise calls, which turns weighted coefficients into the gradient of the rows.
#pragma once

#include "cpu/pairwise/kernel_evaluator.h"

namespace pdavi::PDAVI_ISA {

// For each row i of one layer, Σⱼ Sᵢⱼ (zⱼ - zᵢ), or Σⱼ Sᵢⱼ zⱼ for a kernel of dot products. S is what the evaluator's
// tile holds: the coefficients times the pairs' weights.
template <class T>
class GradientAccumulator {
 public:
  GradientAccumulator(Index max_threads, const KernelEvaluator<T>& evaluator, Index layer, Scratch& scratch);

  // The work on a tile that needs no lock.
  void prepare_tile(int worker, const Tile& tile) const;
  // Adds to the tile's rows or, if `is_transposed`, to its columns.
  void add_tile(int worker, const Tile& tile, bool is_transposed) const;
  // Writes `factor` times the gradient of the packed rows from `first_row` to this layer's columns of `output`.
  void write_gradient(Index first_row, double factor, Out output) const;

 private:
  bool subtracts_row_sums() const;
  void add_close_pairs(const LayerWorkspace<T>& workspace, const Tile& tile, bool is_transposed) const;

  const KernelEvaluator<T>& evaluator_;
  const Index layer_;
  const PackedRows<T>& rows_;
  const int thread_count_;
  const StripMatrix<T> sums_;       // Σⱼ Sᵢⱼ zⱼ, plus Sᵢⱼ (zⱼ - zᵢ) for pairs that are subtracted first
  double* const coefficient_sums_;  // Σⱼ Sᵢⱼ over the other pairs
  const PerWorker<MarginalSums<T>> marginal_sums_;
  const PerWorker<T> row_buffers_;   // one vector length of rows, for an output of another dtype
  const PerWorker<T> paired_tiles_;  // S in bfloat16, for rows in pairs
};

}  // namespace pdavi::PDAVI_ISA
