// Quadratic and bilinear forms of a kernel matrix K. With U its upper triangle and half its diagonal, K = U + Uᵀ.
#include "cpu/operations.h"
#include "cpu/pairwise/batches.h"
#include "cpu/pairwise/kernel_evaluator.h"
#include "cpu/pairwise/precision.h"
#include "cpu/pairwise/value_columns.h"
#include "formulas/noise.h"

namespace pdavi::PDAVI_ISA {
namespace {

// Returns the tile of U.
template <class T>
const T* evaluate_upper_tile(const KernelEvaluator<T>& evaluator, int worker, const Tile& tile) {
  evaluator.evaluate_tile(worker, tile, [&](const RowGroup& group, T* values) { halve_diagonal(tile, group, values); });
  return evaluator.get_workspace(worker).tile;
}

// Returns vᵀKv for each column v.
template <class T>
const double* compute_quadratic_forms(const TileGrid<T>& grid, const KernelEvaluator<T>& evaluator,
                                      const ValueStrips<T>& strips, Scratch& scratch) {
  const Index column_count = strips.column_count, padded_count = round_up(column_count, kLanes<T>);
  const PerWorker<double> tile_sums(scratch, grid.thread_count, padded_count);
  double* totals = scratch.allocate_zeros<double>(grid.count_row_blocks() * column_count);
  grid.for_each_tile(scratch, [&](int worker, const Tile& tile) {
    double* sums = tile_sums[worker];
    std::fill_n(sums, padded_count, 0.0);
    strips.multiply_tile(evaluate_upper_tile(evaluator, worker, tile), tile, tile.columns.first, strips.row_count,
                         [sums, values = strips.data](Index column, Index offset, Vec<T> sum)
                             PDAVI_LAMBDA { add_to_doubles(sums + column, sum * load(values + offset)); });
    double* block_totals = totals + grid.get_row_block_index(tile) * column_count;
    tile.run_in_order([&](const RowBlock&, bool is_transposed) {
      for (Index c = 0; !is_transposed && c < column_count; ++c) block_totals[c] += 2 * sums[c];
    });
  });
  for (Index block = 1; block < grid.count_row_blocks(); ++block)
    for (Index c = 0; c < column_count; ++c) totals[c] += totals[block * column_count + c];
  return totals;
}

// Writes uᵀKv for every two columns u and v to the float64 `output`.
template <class T>
void write_bilinear_forms(const TileGrid<T>& grid, const KernelEvaluator<T>& evaluator, const ValueStrips<T>& strips,
                          Out output, Scratch& scratch) {
  const Index column_count = strips.column_count;
  const StripMatrix<T> products(strips.row_count, column_count, scratch);  // UV
  products.clear();
  grid.for_each_tile(scratch, [&](int worker, const Tile& tile) {
    const T* upper = evaluate_upper_tile(evaluator, worker, tile);
    tile.run_in_order([&](const RowBlock&, bool is_transposed) {
      if (!is_transposed) strips.add_tile_product(upper, tile, tile.columns.first, products);
    });
  });
  const Index stride = strips.padded_width;
  double* forms = scratch.allocate_zeros<double>(column_count * stride);
  const PairDomain& domain = evaluator.kernel.domain;
  for (Index row = domain.band_begin; row < domain.band_end; ++row) {
    for (Index u = 0; u < column_count; ++u) {
      const T value = *strips.get_address(row, u);
      if (value == 0) continue;  // as most are where the columns are groups
      for (Index v = 0; v < column_count; v += kLanes<T>)
        add_to_doubles(forms + u * stride + v, value * load(products.get_address(row, v)));
    }
  }
  for (Index u = 0; u < column_count; ++u)
    for (Index v = 0; v < column_count; ++v)
      set_element(output, u * column_count + v, forms[u * stride + v] + forms[v * stride + u]);
}

// Returns Σ v² for each column v.
template <class T>
const double* sum_column_squares(const ValueStrips<T>& strips, Scratch& scratch) {
  double* sums = scratch.allocate_zeros<double>(round_up(strips.column_count, kLanes<T>));
  for (Index c = 0; c < strips.column_count; c += kLanes<T>) {
    for (Index row = 0; row < strips.row_count; ++row) {
      const Vec<T> values = load(strips.get_address(row, c));
      add_to_doubles(sums + c, values * values);
    }
  }
  return sums;
}

// Whether the MMDs that callers derive from the bilinear `forms` need float64. They treat each column as a group's
// weights.
template <class T>
bool have_group_distances_cancelled(const JointKernel<T>& kernel, const ValueStrips<T>& strips, bool biased,
                                    const double* forms, Scratch& scratch) {
  const Index count = strips.column_count;
  const double* square_sums = sum_column_squares(strips, scratch);
  double* sums = scratch.allocate_zeros<double>(round_up(count, kLanes<T>));
  for (Index c = 0; c < count; c += kLanes<T>)
    for (Index row = 0; row < strips.row_count; ++row) add_to_doubles(sums + c, load(strips.get_address(row, c)));
  const auto compute_mean = [&](Index u, Index v) {
    return forms[u * count + v] / (sums[u] * sums[v] - (u == v && !biased ? square_sums[u] : 0));
  };
  double distance_squares = 0, mean_squares = 0, weight_squares = 0;
  for (Index u = 0; u < count; ++u) {
    for (Index v = 0; v < u; ++v) {
      const double distance = compute_mean(u, u) + compute_mean(v, v) - 2 * compute_mean(u, v);
      if (!std::isfinite(distance)) continue;  // a group has too few rows
      distance_squares += distance * distance;
      mean_squares += std::pow(compute_mean(u, v), 2);
      weight_squares += std::pow(square_sums[u] / (sums[u] * sums[u]) + square_sums[v] / (sums[v] * sums[v]), 2);
    }
  }
  return distance_squares < kCancellationRatio * kCancellationRatio * mean_squares ||
         has_cancelled(kernel, std::sqrt(distance_squares), std::sqrt(weight_squares), biased);
}

// Returns whether T was precise enough.
template <class T>
bool compute_forms(Index max_threads, const KernelFormsInputs& inputs, Out output, Out sigmas) {
  Scratch scratch;
  const PairDomain domain = PairDomain::make_symmetric(inputs.x, inputs.y).select_band(inputs.band[0], inputs.band[1]);
  const JointKernel<T> kernel(max_threads, inputs.x, inputs.y, domain,
                              KernelParameters(inputs.spec, sigmas).split_layers(inputs.widths, inputs.counts), kPanels,
                              scratch);
  if (inputs.cross && is_nearly_constant(kernel)) return false;
  const ValueStrips<T> strips(max_threads, inputs.values, T(inputs.center), scratch);
  const TileGrid<T> grid(max_threads, domain, inputs.x.columns + strips.column_count);
  const KernelEvaluator<T> evaluator(kernel, grid.thread_count, {kernel.typical_value, inputs.biased}, scratch);
  if (inputs.cross) {
    write_bilinear_forms(grid, evaluator, strips, output, scratch);
    return !have_group_distances_cancelled(kernel, strips, inputs.biased, static_cast<double*>(output.data), scratch);
  }

  const double* forms = compute_quadratic_forms(grid, evaluator, strips, scratch);
  for (Index c = 0; c < strips.column_count; ++c) set_element(output, c, forms[c]);
  if (!inputs.biased || domain.band_end - domain.band_begin < domain.row_count) return true;
  const double* square_sums = sum_column_squares(strips, scratch);
  double forms_norm = 0, square_sums_norm = 0;
  for (Index c = 0; c < strips.column_count; ++c) {
    if (forms[c] <
        formulas::compute_mmd_noise_floor(kernel.get_magnitude(), square_sums[c], std::numeric_limits<T>::epsilon()))
      set_element(output, c, 0);
    forms_norm += forms[c] * forms[c];
    square_sums_norm += square_sums[c] * square_sums[c];
  }
  return !has_cancelled(kernel, std::sqrt(forms_norm), std::sqrt(square_sums_norm), true);
}

}  // namespace

void kernel_forms(Index max_threads, const KernelFormsInputs& inputs, Out sums, Out sigmas) {
  max_threads = limit_pair_threads(max_threads, inputs.values.rows);
  run_with_double_fallback(inputs.x,
                           [&](auto zero) { return compute_forms<decltype(zero)>(max_threads, inputs, sums, sigmas); });
}

}  // namespace pdavi::PDAVI_ISA
