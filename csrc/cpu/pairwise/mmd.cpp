// MMD and joint MMD with their gradient, in one pass over the upper triangle of the concatenated rows' pairs.
#include "cpu/operations.h"
#include "cpu/pairwise/batches.h"
#include "cpu/pairwise/gradient_traversal.h"
#include "cpu/pairwise/precision.h"
#include "formulas/noise.h"

namespace pdavi::PDAVI_ISA {
namespace {

// Pair (i, j) has the weight rows[i] · columns[side of i][j]. The sums over x-x, y-y and x-y pairs nearly cancel, so
// the normalising factors in `columns` are computed in double from the rounded `rows`. Padding has the weight 0.
template <class T>
struct PairWeights {
  T* rows;
  double* columns[2];
  T* rounded_columns[2];  // for the gradient
  double square_sum = 0;  // of the normalised weights of both sides

  PairWeights(In x_weight, Index x_count, In y_weight, Index y_count, bool unbiased, Scratch& scratch) {
    const Index padded_count = round_up(x_count + y_count, kLanes<T>), bounds[] = {0, x_count, x_count + y_count};
    rows = scratch.allocate_zeros<T>(3 * padded_count);
    columns[0] = scratch.allocate_zeros<double>(2 * padded_count), columns[1] = columns[0] + padded_count;
    rounded_columns[0] = rows + padded_count, rounded_columns[1] = rows + 2 * padded_count;
    double sums[2], within_factors[2];
    for (const int side : {0, 1}) {
      const Matrix& given = side ? y_weight : x_weight;
      const Index count = bounds[side + 1] - bounds[side];
      T* weights = rows + bounds[side];
      double sum = double(count), squares = double(count);
      if (given.present) {
        double total = sum = squares = 0;
        for (Index i = 0; i < count; ++i) total += get_element<double>(given, i);
        const double inverse_total = 1 / total;
        for (Index i = 0; i < count; ++i) {
          const double weight = weights[i] = T(get_element<double>(given, i) * inverse_total);
          sum += weight;
          squares += weight * weight;
        }
      } else {
        const double weight = std::ldexp(1.0, -std::ilogb(sum));  // exact, and near 1 / count
        std::fill_n(weights, count, T(weight));
        sum *= weight;
        squares *= weight * weight;
      }
      sums[side] = sum;
      within_factors[side] = 1 / (unbiased ? sum * sum - squares : sum * sum);
      square_sum += squares / (sum * sum);
    }
    for (const int side : {0, 1}) {
      for (const int column_side : {0, 1}) {
        const double factor = side == column_side ? within_factors[side] : -1 / (sums[0] * sums[1]);
        for (Index j = bounds[column_side]; j < bounds[column_side + 1]; ++j)
          rounded_columns[side][j] = T(columns[side][j] = factor * rows[j]);
      }
    }
  }
};

// Adds Σᵣ row_weights[r] · values[r][j] to each of the group's `column_sums`.
template <class T>
PDAVI_INLINE void add_weighted_rows(RowGroup group, Vec<T> row_weights, const T* values, double* column_sums) {
  for (Index j = group.first_column; j < group.column_end; j += kLanes<T>) {
    Vec<T> sums[2] = {};
    PDAVI_UNROLL for (int r = 0; r < kLanes<T>; ++r)
      sums[r % 2] += row_weights[r] * load(values + r * kTileStride<T> + j);
    add_to_doubles(column_sums + j, sums[0] + sums[1]);
  }
}

// Returns the tile's part of the weighted sum over ordered pairs, and weights the coefficients.
template <class T>
double sum_tile(const KernelEvaluator<T>& evaluator, const PairWeights<T>& weights, bool with_gradient, int worker,
                const Tile& tile) {
  const Index x_count = evaluator.kernel.domain.y_offset, column_count = round_up(tile.columns.count, kLanes<T>);
  alignas(64) double column_sums[2][kTileSide<T>];  // over the tile's rows of x, and of y
  for (double* sums : column_sums) std::fill_n(sums, column_count, 0.0);
  evaluator.evaluate_tile(worker, tile, [&](const RowGroup& group, T* values) {
    const Index first_row = tile.rows.first + group.first_row;
    for (Index r = 0; with_gradient && r < group.row_count; ++r) {
      const T row_weight = weights.rows[first_row + r];
      const T* column_weights = weights.rounded_columns[first_row + r >= x_count] + tile.columns.first;
      evaluator.apply_weights(worker, group, group.first_row + r,
                              [&](Index j) PDAVI_LAMBDA { return row_weight * load(column_weights + j); });
    }
    halve_diagonal(tile, group, values);
    const Index x_rows = std::clamp<Index>(x_count - first_row, 0, group.row_count);
    const auto is_x_row = get_lane_indices<T>() < Bits<T>(x_rows);
    const Vec<T> row_weights = load(weights.rows + first_row);
    if (x_rows > 0) add_weighted_rows(group, is_x_row ? row_weights : Vec<T>{}, values, column_sums[0]);
    if (x_rows < group.row_count) add_weighted_rows(group, is_x_row ? Vec<T>{} : row_weights, values, column_sums[1]);
  });
  const double *x_weights = weights.columns[0] + tile.columns.first,
               *y_weights = weights.columns[1] + tile.columns.first;
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (Index j = 0; j < column_count; ++j) total += column_sums[0][j] * x_weights[j] + column_sums[1][j] * y_weights[j];
  return 2 * total;
}

// Returns whether T was precise enough. If not, it clears `with_gradient` unless the gradient has cancelled too.
template <class T>
bool compute_mmd(Index max_threads, const MmdInputs& inputs, Index entry, bool& with_gradient, Out value, Out sigmas,
                 Out gradient) {
  Scratch scratch;
  const Matrix x = inputs.x.get_batch_entry(entry), y = inputs.y.get_batch_entry(entry);
  const PairDomain domain = PairDomain::make_symmetric(x, y);
  const JointKernel<T> kernel(max_threads, x, y, domain,
                              KernelParameters(inputs.spec, sigmas, entry).split_layers(inputs.widths, inputs.counts),
                              kPanels | (with_gradient ? kStrips : 0), scratch);
  const PairWeights<T> weights(inputs.x_weight.get_row(entry), x.rows, inputs.y_weight.get_row(entry), y.rows,
                               inputs.unbiased, scratch);
  const TileGrid<T> grid(max_threads, domain, x.columns * (with_gradient ? 3 : 1));
  // The weights sum to 0, so the shift only shrinks the terms and their rounding errors.
  const KernelEvaluator<T> evaluator(kernel, grid.thread_count, {kernel.typical_value, !inputs.unbiased, with_gradient},
                                     scratch);
  GradientTraversal<T> traversal(max_threads, grid, scratch);
  if (with_gradient) {
    const Matrix rows = gradient.get_batch_entry(entry);
    traversal.add_output(evaluator, 2, rows.row_range(0, x.rows), rows.row_range(x.rows, y.rows));
  }
  double sum = traversal.run(
      [&](int worker, const Tile& tile) { return sum_tile(evaluator, weights, with_gradient, worker, tile); });

  const double noise_floor =
      formulas::compute_mmd_noise_floor(kernel.get_magnitude(), weights.square_sum, std::numeric_limits<T>::epsilon());
  if (!inputs.unbiased && sum < noise_floor) sum = 0;
  set_element(value, entry, sum + inputs.offset);
  // The gradient of a biased value cancels as its square root does. Rows that are not centred cancel with the value.
  with_gradient &= kernel.is_dot_product() ||
                   (!inputs.unbiased && has_cancelled(kernel, sum / kCancellationRatio, weights.square_sum, true));
  return !has_cancelled(kernel, sum + inputs.offset, weights.square_sum, !inputs.unbiased);
}

}  // namespace

void mmd(Index max_threads, const MmdInputs& inputs, Out value, Out sigmas, Out gradient) {
  advise_huge_pages(gradient);
  for_each_batch_entry(max_threads, inputs.x, inputs.y, [&](Index entry, Index entry_threads) {
    bool with_gradient = inputs.with_gradient;
    run_with_double_fallback(inputs.x, [&](auto zero) {
      return compute_mmd<decltype(zero)>(entry_threads, inputs, entry, with_gradient, value, sigmas, gradient);
    });
  });
}

}  // namespace pdavi::PDAVI_ISA
