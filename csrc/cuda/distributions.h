// The first step of every Jensen-Shannon operation: rows become masses, width · p, floored so that each logarithm is
// finite. The factor keeps the logarithms near 0, where the special-function unit's absolute error is smallest.
#pragma once

#include "cuda/device_math.h"
#include "cuda/elements.h"
#include "cuda/reductions.h"
#include "formulas/divergence.h"
#include "formulas/entropy.h"

namespace pdavi::cuda {
namespace {

template <class T>
PDAVI_DEVICE T compute_mass(T probability, Index width) {
  return formulas::clamp_probability<T>(probability) * T(width);
}

// Half of the formulas' M(p, p), for one column.
template <class T>
PDAVI_DEVICE T compute_half_self_term(T mass) {
  return T(0.5) * formulas::compute_mixture_term<Math>(mass, mass);
}

// Computes the divergence from the sum over the columns of M(p, q) minus both half self terms.
template <class T>
struct DivergenceFinalizer {
  T scale;

  PDAVI_DEVICE explicit DivergenceFinalizer(Index width) : scale(width ? 1 / T(width) : 0) {}
  PDAVI_DEVICE T operator()(T sum) const { return formulas::compute_js_divergence<T>(0 - sum * scale); }
};

// `derivative` is with respect to a probability, and `mean_derivative` is its mean under the row's probabilities.
template <class T>
PDAVI_DEVICE T compute_input_gradient(T derivative, T mean_derivative, T mass, Index width, bool from_logits) {
  return from_logits ? mass / T(width) * (derivative - mean_derivative) : derivative;
}

template <class T>
PDAVI_DEVICE void store_row_masses(const Matrix& input, Index row, bool from_logits, T* masses) {
  const Index width = input.columns;
  T peak = -INFINITY, total = 0;
  for (Index column = get_lane_index(); column < width; column += kWarpSize)
    peak = fmax(peak, masses[column] = load_element<T>(input, row, column));
  if (from_logits) {
    peak = reduce_max(kWarpSize, peak);
    for (Index column = get_lane_index(); column < width; column += kWarpSize)
      total += masses[column] = exp(masses[column] - peak);
    total = reduce_sum(kWarpSize, total);
  }
  for (Index column = get_lane_index(); column < width; column += kWarpSize)
    masses[column] = compute_mass(from_logits ? masses[column] / total : masses[column], width);
}

// One warp per row. `masses` receives the rows of `centers` and then those of x.
template <class T>
PDAVI_KERNEL(2)
store_masses_kernel(Matrix centers, Matrix x, bool from_logits, T* masses) {
  const Index row = get_global_warp_index();
  if (row < centers.rows) store_row_masses(centers, row, from_logits, masses + row * x.columns);
  else if (row < centers.rows + x.rows) store_row_masses(x, row - centers.rows, from_logits, masses + row * x.columns);
}

// The masses of the centres and of up to `rows` rows of x.
template <class T>
struct MassBuffer {
  Index class_count, width;
  ScratchBuffer<T> memory;

  MassBuffer(In centers, Index rows)
      : class_count(centers.rows), width(centers.columns), memory((class_count + rows) * width) {}

  const T* get_centers() const { return memory.get(); }
  const T* get_x() const { return memory.get() + class_count * width; }

  void compute(Index stream, In x, In centers, bool from_logits) const {
    launch_kernel(store_masses_kernel<T>, ceil_div(class_count + x.rows, kWarpsPerBlock), stream, centers, x,
                  from_logits, memory.get());
  }
};

}  // namespace
}  // namespace pdavi::cuda
