// Rows centred, scaled and laid out for the tile products.
#pragma once

#include "cpu/memory.h"
#include "cpu/pairwise/product_form.h"
#include "cpu/pairwise/strip_matrix.h"
#include "cpu/pairwise/tiles.h"
#include "cpu/rows.h"

namespace pdavi::PDAVI_ISA {

// The rows of x, then those of y from row `y_offset`.
struct ConcatenatedInputs {
  Matrix x, y;
  Index y_offset;

  PDAVI_INLINE const Matrix& get_source(Index row) const { return row < y_offset ? x : y; }
  PDAVI_INLINE Index get_source_row(Index row) const { return row < y_offset ? row : row - y_offset; }
  PDAVI_INLINE bool is_padding(Index row) const { return get_source_row(row) >= get_source(row).rows; }

  template <class T>
  PDAVI_INLINE const T* read(Index row, T* buffer) const {
    return read_row(get_source(row), get_source_row(row), 0, x.columns, buffer);
  }
};

// What a layer's kernels require of the packed rows. Lengths are in the inputs' units, and infinite where none applies.
struct AccuracyRequirements {
  bool is_dot_product = false;
  bool has_distance_terms = false;
  double smooth_sigma = kInfinity<double>;    // the smallest σ of the "squared_distance" terms
  double distance_sigma = kInfinity<double>;  // the smallest σ of the "distance" terms
  double unit_length = kInfinity<double>;     // is scaled to about 1, so that squares neither overflow nor underflow
};

// kRowPairs is only a preference, and excludes kPanels.
enum RowLayout { kPanels = 1, kStrips = 2, kRowPairs = 4 };

// The inputs times `scale`, zero-padded to a multiple of the vector length in rows and columns.
template <class T>
struct PackedRows {
  ConcatenatedInputs inputs;
  Index width, padded_row_count;
  Index stride;  // of the buffers that hold a few rows
  Index depth;   // columns of a panel
  double scale;  // a power of two
  ProductForm form;
  StripMatrix<T> strips;       // for gradients
  StripMatrix<T> row_pairs;    // half as many rows, for gradients in the bfloat16_pairs form
  T* panels = nullptr;         // (padded_row_count / lanes, depth, lanes), for statistics
  T* squared_norms = nullptr;  // (padded_row_count,), with panels
  T close_pair_ratio = 0;      // if not 0, pairs with ‖a - b‖² below this times ‖a‖² + ‖b‖² are recomputed

  // `layouts` is a union of RowLayout flags.
  PackedRows(Index max_threads, const ConcatenatedInputs& inputs, const PairDomain& domain, const T* center,
             const AccuracyRequirements& requirements, int layouts, Scratch& scratch);

  const T* get_panel(Index row) const { return get_panel_address(panels, depth, row); }
};

}  // namespace pdavi::PDAVI_ISA
