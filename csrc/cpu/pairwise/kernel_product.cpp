// A kernel matrix times columns of values, one tile at a time.
#include "cpu/operations.h"
#include "cpu/pairwise/batches.h"
#include "cpu/pairwise/kernel_evaluator.h"
#include "cpu/pairwise/value_columns.h"

namespace pdavi::PDAVI_ISA {
namespace {

template <class T>
void compute_product(Index max_threads, In x, In y, In values, const KernelParameters& parameters, Out output) {
  Scratch scratch;
  const PairDomain domain = PairDomain::make_rectangular<T>(x, y);
  const JointKernel<T> kernel(max_threads, x, y, domain, parameters, kPanels, scratch);
  const ValueStrips<T> strips(max_threads, values, 0, scratch);
  const TileGrid<T> grid(max_threads, domain, x.columns + values.columns);
  const KernelEvaluator<T> evaluator(kernel, grid.thread_count, {}, scratch);
  const StripMatrix<T> sums(domain.y_offset, values.columns, scratch);
  sums.clear();

  grid.for_each_tile(scratch, [&](int worker, const Tile& tile) {
    evaluator.evaluate_tile(worker, tile, [](const RowGroup&, const T*) {});
    tile.rows.run_in_order([&] {
      strips.add_tile_product(evaluator.get_workspace(worker).tile, tile, tile.columns.first - domain.y_offset, sums);
    });
  });
  for (Index row = 0; row < x.rows; ++row)
    for (Index column = 0; column < values.columns; column += sums.kStripWidth)
      store_row(output, row, column, std::min(sums.kStripWidth, values.columns - column),
                sums.get_address(row, column));
}

}  // namespace

void kernel_product(Index max_threads, In x, In y, In values, const KernelSpec& spec, Out sums, Out sigmas) {
  advise_huge_pages(sums);
  for_each_batch_entry(max_threads, x, y, [&](Index entry, Index entry_threads) {
    dispatch_accumulator_type(x, [&](auto zero) {
      compute_product<decltype(zero)>(entry_threads, x.get_batch_entry(entry), y.get_batch_entry(entry),
                                      values.get_batch_entry(entry), {spec, sigmas, entry},
                                      sums.get_batch_entry(entry));
    });
  });
}

}  // namespace pdavi::PDAVI_ISA
