// The parts of the MMD estimator that do not depend on the traversal: weights, reference values and the final value.
#pragma once

#include "cuda/kernel_mixture.h"
#include "formulas/noise.h"

namespace pdavi::cuda {

// The pair weight is w_i w_j · `within` on one side, and -w_i w_j times both `inverse_sum`s across the sides. The three
// sums nearly cancel, so these are computed in float64 from the rounded weights w that the sums use.
struct SideNormalization {
  double within, inverse_sum;
  double square_sum;  // of the normalised weights
};

template <class T>
struct PairNormalization {
  T within_x, within_y, across;

  PDAVI_DEVICE explicit PairNormalization(const SideNormalization* sides)
      : within_x(T(sides[0].within)),
        within_y(T(sides[1].within)),
        across(-T(sides[0].inverse_sum) * T(sides[1].inverse_sum)) {}

  PDAVI_DEVICE T get_factor(bool row_in_x, bool other_in_x) const {
    return row_in_x != other_in_x ? across : row_in_x ? within_x : within_y;
  }
};

// The kernel at the statistic 0 and at the mean statistic. The pair weights sum to 0, so subtracting `at_mean` from
// every kernel value leaves the MMD unchanged and reduces its rounding error.
template <class T>
struct ReferenceValues {
  T at_zero, at_mean;
};

// The warp that resolved `terms[kernels]` calls this, and each lane reads the terms that it wrote.
template <class T>
PDAVI_DEVICE ReferenceValues<T> compute_reference_values(const KernelTerm<T>* terms, Range kernels, bool is_dot_product,
                                                         double mean_statistic) {
  const Vector<T, 2> statistics{0, T(mean_statistic)};
  T at_zero = 0, at_mean = 0;
  for (Index kernel = kernels.begin + get_lane_index(); kernel < kernels.end; kernel += kWarpSize) {
    const Vector<T, 2> values = evaluate_kernels(terms, {kernel, kernel + 1}, is_dot_product, statistics).values;
    at_zero += values[0];
    at_mean += values[1];
  }
  return {reduce_sum(kWarpSize, at_zero), reduce_sum(kWarpSize, at_mean)};
}

// The kernel argument that holds a batch's samples and the estimator's options.
struct MmdEstimator {
  Matrix x, y, x_weight, y_weight;
  bool unbiased;
  double offset;

  explicit MmdEstimator(const MmdInputs& inputs)
      : x(inputs.x),
        y(inputs.y),
        x_weight(inputs.x_weight),
        y_weight(inputs.y_weight),
        unbiased(inputs.unbiased),
        offset(inputs.offset) {}

  // Fills the part of `weights` (n + m) and of `sides` (2) that belongs to `side`, which is 0 for x and 1 for y. A
  // group of `group_size` threads calls this.
  template <class T>
  PDAVI_DEVICE void normalize_weights(Index entry, int side, int group_size, T* weights,
                                      SideNormalization* sides) const {
    const Matrix given = side == 0 ? x_weight.get_row(entry) : y_weight.get_row(entry);
    const Index row_count = side == 0 ? x.rows : y.rows, first_row = get_index_in_group(group_size);
    if (side == 1) weights += x.rows;
    double total = 0, sum = 0, square_sum = 0;
    for (Index row = first_row; row < row_count; row += group_size) total += load_weight<double>(given, row);
    const double inverse_total = 1 / reduce_sum(group_size, total);
    for (Index row = first_row; row < row_count; row += group_size) {
      const double weight = weights[row] = T(load_weight<double>(given, row) * inverse_total);
      sum += weight;
      square_sum += weight * weight;
    }
    sum = reduce_sum(group_size, sum);
    square_sum = reduce_sum(group_size, square_sum);
    if (first_row == 0)
      sides[side] = {1 / (unbiased ? sum * sum - square_sum : sum * sum), 1 / sum, square_sum / (sum * sum)};
  }

  PDAVI_DEVICE bool includes_pair(Index row, Index other) const { return !unbiased || row != other; }

  // Returns the result, given the weighted sum over all pairs.
  template <class T>
  PDAVI_DEVICE T finalize_value(double pair_sum, const SideNormalization* sides, ReferenceValues<T> reference) const {
    const double magnitude = fmax(fabs(double(reference.at_zero)), fabs(double(reference.at_mean)));
    const double noise_floor = formulas::compute_mmd_noise_floor(magnitude, sides[0].square_sum + sides[1].square_sum,
                                                                 sizeof(T) == 8 ? DBL_EPSILON : FLT_EPSILON);
    return T((!unbiased && pair_sum < noise_floor ? 0 : pair_sum) + offset);
  }
};

}  // namespace pdavi::cuda
