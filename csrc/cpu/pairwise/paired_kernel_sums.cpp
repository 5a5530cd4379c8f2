// The sums of two kernel matrices over paired rows that HSIC and CKA need, and their gradient. Each is one pass over
// the upper triangle. Side 0 is x with the kernel K, and side 1 is y with L.
#include <array>

#include "cpu/operations.h"
#include "cpu/pairwise/batches.h"
#include "cpu/pairwise/gradient_traversal.h"
#include "cpu/pairwise/precision.h"

namespace pdavi::PDAVI_ISA {
namespace {

constexpr int kSides[] = {0, 1};

template <class T>
JointKernel<T> make_side_kernel(Index max_threads, In rows, const KernelParameters& parameters,
                                const std::vector<Index>& counts, int side, bool with_gradient, Scratch& scratch) {
  return {max_threads,
          rows,
          {},
          PairDomain::make_symmetric(rows, {}),
          parameters.select_kernels(side ? counts[0] : 0, counts[side]),
          kPanels | (with_gradient ? kStrips : 0),
          scratch};
}

template <class T>
bool does_centering_cancel(const JointKernel<T> (&kernels)[2], Scratch& scratch) {
  return std::any_of(kernels, kernels + 2, [&](const JointKernel<T>& kernel) {
    return is_nearly_constant(kernel) || is_dominated_by_outliers(kernel, scratch);
  });
}

// A power of two near `magnitude`, or 1 if that is 0 or not finite.
double round_to_power_of_two(double magnitude) {
  return std::isnormal(magnitude) ? std::ldexp(1.0, std::ilogb(magnitude)) : 1;
}

// The order of magnitude of the kernel's largest values.
template <class T>
double estimate_value_range(const JointKernel<T>& kernel) {
  return std::max(std::abs(kernel.diagonal_value), std::abs(kernel.typical_value));
}

// Calls `body(group, values of K′, values of L′)` for each row group.
template <class T, class Body>
void evaluate_both_sides(const KernelEvaluator<T> (&evaluators)[2], int worker, const Tile& tile, Body body) {
  evaluators[1].compute_statistics(worker, tile);
  evaluators[0].evaluate_tile(worker, tile, [&](const RowGroup& group, T* x_values) {
    body(group, x_values, evaluators[1].evaluate_row_group(worker, tile, group));
  });
}

// Σ K′L′, Σ K′² and Σ L′² over ordered pairs, with each side times its scale so that the products stay in T's range.
template <class T>
struct ProductSums {
  double lanes[3][kLanes<T>] = {};

  void add_row_group(const Tile& tile, RowGroup group, const T* x_values, T x_scale, const T* y_values, T y_scale) {
    for (Index j = group.first_column; j < group.column_end; j += kLanes<T>) {
      Vec<T> sums[3] = {};
      const auto add_rows = [&](auto get_multiplicity) PDAVI_LAMBDA {
        PDAVI_UNROLL for (int r = 0; r < kLanes<T>; ++r) {
          const Vec<T> a = load(x_values + r * kTileStride<T> + j) * x_scale,
                       b = load(y_values + r * kTileStride<T> + j) * y_scale;
          sums[0] += a * get_multiplicity(r) * b;
          sums[1] += a * get_multiplicity(r) * a;
          sums[2] += b * get_multiplicity(r) * b;
        }
      };
      if (tile.is_diagonal() && j == group.first_column)
        add_rows([](int r) PDAVI_LAMBDA { return get_lane_indices<T>() == r ? splat(T(0.5)) : splat(T(1)); });
      else add_rows([](int) PDAVI_LAMBDA { return T(1); });
      PDAVI_UNROLL for (int product = 0; product < 3; ++product)
        add_to_doubles(lanes[product], sums[product]);
    }
  }

  double get_total(int product) const { return 2 * std::accumulate(lanes[product], lanes[product] + kLanes<T>, 0.0); }
};

// Returns whether T was precise enough.
template <class T>
bool compute_sums(Index max_threads, In x, In y, const KernelParameters& parameters, const std::vector<Index>& counts,
                  bool biased, double* products, double* row_sums, double* shifts) {
  Scratch scratch;
  const JointKernel<T> kernels[] = {make_side_kernel<T>(max_threads, x, parameters, counts, 0, false, scratch),
                                    make_side_kernel<T>(max_threads, y, parameters, counts, 1, false, scratch)};
  if (does_centering_cancel(kernels, scratch)) return false;
  double scales[2];
  for (const int side : kSides) {
    const double typical_value = kernels[side].typical_value;
    shifts[side] = x.dtype == DType::float64 ? typical_value : float(typical_value);
    scales[side] = 1 / round_to_power_of_two(estimate_value_range(kernels[side]));
  }
  const TileGrid<T> grid(max_threads, kernels[0].domain, x.columns + y.columns + 40);
  const KernelEvaluator<T> evaluators[] = {{kernels[0], grid.thread_count, {shifts[0], biased}, scratch},
                                           {kernels[1], grid.thread_count, {shifts[1], biased}, scratch}};
  double* block_products = scratch.allocate_zeros<double>(3 * grid.count_row_blocks());
  std::fill_n(row_sums, 2 * x.rows, 0.0);

  grid.for_each_tile(scratch, [&](int worker, const Tile& tile) {
    ProductSums<T> product_sums;
    MarginalSums<T> marginal_sums[2];
    for (MarginalSums<T>& sums : marginal_sums) sums.clear(tile);
    evaluate_both_sides(evaluators, worker, tile, [&](const RowGroup& group, T* x_values, T* y_values) {
      product_sums.add_row_group(tile, group, x_values, T(scales[0]), y_values, T(scales[1]));
      for (const int side : kSides) {
        halve_diagonal(tile, group, side ? y_values : x_values);
        marginal_sums[side].add_row_group(group, side ? y_values : x_values);
      }
    });
    tile.run_in_order([&](const RowBlock&, bool is_transposed) {
      for (const int side : kSides) marginal_sums[side].add_to_totals(tile, is_transposed, row_sums + side * x.rows);
      for (int product = 0; !is_transposed && product < 3; ++product)
        block_products[3 * grid.get_row_block_index(tile) + product] += product_sums.get_total(product);
    });
  });

  const double product_scales[] = {scales[0] * scales[1], scales[0] * scales[0], scales[1] * scales[1]};
  for (int product = 0; product < 3; ++product) {
    double total = 0;
    for (Index block = 0; block < grid.count_row_blocks(); ++block) total += block_products[3 * block + product];
    products[product] = total / product_scales[product];
  }
  return true;
}

// One side's pair weights over `scale`, which keeps them in T's range.
template <class T>
struct PairWeights {
  double scale;
  T mixing[2];
  T* offsets;

  PairWeights(const PairedKernelSumsBackwardInputs& inputs, int side, const JointKernel<T> (&kernels)[2],
              Scratch& scratch) {
    const Index row_count = inputs.x.rows;
    const double* exact_mixing = static_cast<const double*>(inputs.mixing.data) + 2 * side;
    const double* exact_offsets = static_cast<const double*>(inputs.offsets.data) + row_count * side;
    double magnitude = 0;
    for (const int other : kSides)
      magnitude = std::max(magnitude, std::abs(exact_mixing[other]) * estimate_value_range(kernels[other]));
    for (Index row = 0; row < row_count; ++row) magnitude = std::max(magnitude, std::abs(exact_offsets[row]));
    scale = round_to_power_of_two(magnitude);
    for (const int other : kSides) mixing[other] = T(exact_mixing[other] / scale);
    offsets = scratch.allocate_zeros<T>(round_up(row_count, kLanes<T>));
    for (Index row = 0; row < row_count; ++row) offsets[row] = T(exact_offsets[row] / scale);
  }
};

// Returns whether T was precise enough.
template <class T>
bool compute_gradients(Index max_threads, const PairedKernelSumsBackwardInputs& inputs, Out grad_x, Out grad_y) {
  Scratch scratch;
  const KernelParameters parameters(inputs.kinds, inputs.sigmas);
  const bool needs_gradient[] = {inputs.needs_gradient[0], inputs.needs_gradient[1]};
  const JointKernel<T> kernels[] = {
      make_side_kernel<T>(max_threads, inputs.x, parameters, inputs.counts, 0, needs_gradient[0], scratch),
      make_side_kernel<T>(max_threads, inputs.y, parameters, inputs.counts, 1, needs_gradient[1], scratch)};
  if (does_centering_cancel(kernels, scratch)) return false;
  const TileGrid<T> grid(max_threads, kernels[0].domain, 3 * (inputs.x.columns + inputs.y.columns) + 40);
  const auto make_evaluator = [&](int side) {
    return KernelEvaluator<T>(kernels[side], grid.thread_count,
                              {get_element<double>(inputs.shifts, side), inputs.biased, needs_gradient[side]}, scratch);
  };
  const KernelEvaluator<T> evaluators[] = {make_evaluator(0), make_evaluator(1)};
  const PairWeights<T> weights[] = {{inputs, 0, kernels, scratch}, {inputs, 1, kernels, scratch}};

  GradientTraversal<T> traversal(max_threads, grid, scratch);
  for (const int side : kSides)
    if (needs_gradient[side])
      traversal.add_output(evaluators[side], 2 * weights[side].scale, side ? grad_y : grad_x, {});
  traversal.run([&](int worker, const Tile& tile) {
    evaluate_both_sides(evaluators, worker, tile, [&](const RowGroup& group, const T* x_values, const T* y_values) {
      for (const int side : kSides) {
        const T x_mixing = weights[side].mixing[0], y_mixing = weights[side].mixing[1];
        const T* column_offsets = weights[side].offsets + tile.columns.first;
        for (Index r = 0; needs_gradient[side] && r < group.row_count; ++r) {
          const T row_offset = weights[side].offsets[tile.rows.first + group.first_row + r];
          const T *x_row = x_values + r * kTileStride<T>, *y_row = y_values + r * kTileStride<T>;
          evaluators[side].apply_weights(worker, group, group.first_row + r, [&](Index j) PDAVI_LAMBDA {
            return x_mixing * load(x_row + j) + (y_mixing * load(y_row + j) - (row_offset + load(column_offsets + j)));
          });
        }
      }
    });
    return 0.0;
  });
  return true;
}

}  // namespace

void paired_kernel_sums(Index max_threads, In x, In y, const KernelSpec& spec, const std::vector<Index>& counts,
                        bool biased, Out products, Out row_sums, Out shifts, Out sigmas) {
  run_with_double_fallback(x, [&](auto zero) {
    return compute_sums<decltype(zero)>(limit_pair_threads(max_threads, x.rows), x, y, {spec, sigmas}, counts, biased,
                                        static_cast<double*>(products.data), static_cast<double*>(row_sums.data),
                                        static_cast<double*>(shifts.data));
  });
}

void paired_kernel_sums_backward(Index max_threads, const PairedKernelSumsBackwardInputs& inputs, Out grad_x,
                                 Out grad_y) {
  advise_huge_pages(grad_x);
  advise_huge_pages(grad_y);
  run_with_double_fallback(inputs.x, [&](auto zero) {
    return compute_gradients<decltype(zero)>(limit_pair_threads(max_threads, inputs.x.rows), inputs, grad_x, grad_y);
  });
}

}  // namespace pdavi::PDAVI_ISA
