#include "cpu/pairwise/pair_statistics.h"

namespace pdavi::PDAVI_ISA {
namespace {

// The direct form needs a register for the difference, which 16 registers leave only beside 2 vectors.
template <ProductForm Form>
constexpr int kFormVectors = Form == ProductForm::direct && kRegisters == 16 ? 2 : kProductVectors;

// Adds columns [begin, begin + kMaxDepth) of the rows to the statistics of tile rows [first_row, row_end) and `Vectors`
// vectors of tile columns from `first_column`. The last such range completes them.
template <class T, int Vectors, ProductForm Form>
__attribute__((noinline)) void compute_strip(const PackedRows<T>& rows, const Tile& tile, Index first_row,
                                             Index row_end, Index first_column, Index begin, T* statistics) {
  constexpr int lanes = kLanes<T>;
  constexpr bool subtracts_norms = Form == ProductForm::bfloat16_pairs || Form == ProductForm::centered;
  const Index depth = rows.depth, column = tile.columns.first + first_column;
  const T *column_panel = rows.get_panel(column) + begin * lanes, *column_norms = rows.squared_norms + column;
  const T *row_panels = rows.get_panel(tile.rows.first) + begin * lanes,
          *row_norms = rows.squared_norms + tile.rows.first;
  const bool is_first = begin == 0, is_last = begin + kMaxDepth >= depth;
  for (Index i = first_row; i < row_end; i += kRegisterTileRows<T, Vectors>) {
    multiply_register_tile<T, Vectors, 1, lanes>(
        std::min(kMaxDepth, depth - begin), get_panel_address(row_panels, depth, i), column_panel, depth * lanes, lanes,
        [](Vec<T> sum, Vec<T> a, Vec<T> b, int, int) PDAVI_LAMBDA { return add_pair_term<Form>(sum, a, b); },
        [&](int r, int v, Vec<T> sum) PDAVI_LAMBDA {
          T* address = statistics + (i + r) * kTileStride<T> + first_column + v * lanes;
          if (!is_first) sum += load(address);
          // Rounding may take the difference below 0.
          if (subtracts_norms && is_last)
            sum = clamp_vector_min((row_norms[i + r] + load(column_norms + v * lanes)) - 2 * sum, Vec<T>{});
          store(address, sum);
        });
  }
}

}  // namespace

template <class T>
void compute_pair_statistics(const PackedRows<T>& rows, const Tile& tile, T* statistics) {
  dispatch_product_form<T>(rows.form, [&](auto form_constant) {
    constexpr ProductForm form = decltype(form_constant)::value;
    constexpr Index lanes = kLanes<T>, strip_width = kFormVectors<form> * lanes;
    for (Index begin = 0; begin < std::max<Index>(rows.depth, 1); begin += kMaxDepth) {
      for (Index strip = 0; strip < tile.columns.count; strip += strip_width) {
        const Index strip_end = std::min(tile.columns.count, strip + strip_width);
        const auto compute_rows = [&](Index first_row, Index row_end, Index first_column) {
          dispatch_vector_count<T, kFormVectors<form>>(strip_end - first_column, [&](auto vectors) {
            compute_strip<T, vectors, form>(rows, tile, first_row, std::min(row_end, tile.rows.count), first_column,
                                            begin, statistics);
          });
        };
        compute_rows(0, tile.is_diagonal() ? strip + lanes : tile.rows.count, strip);
        for (Index i = strip + lanes; tile.is_diagonal() && i < strip_end; i += lanes) compute_rows(i, i + lanes, i);
      }
    }
  });
}

template void compute_pair_statistics(const PackedRows<float>&, const Tile&, float*);
template void compute_pair_statistics(const PackedRows<double>&, const Tile&, double*);

}  // namespace pdavi::PDAVI_ISA
