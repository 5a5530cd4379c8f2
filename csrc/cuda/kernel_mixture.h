// Evaluates a sum of kernels. This is the only file that uses the formulas of formulas/kernels.h.
//
// A traversal supplies each pair's statistic: the dot product if `is_dot_product`, and otherwise the squared distance.
// It gets back k(a, b) and a gradient coefficient c, where the gradient of k for a is c · b or c · (b - a)
// respectively.
#pragma once

#include "cuda/argument_array.h"
#include "cuda/device_math.h"
#include "cuda/reductions.h"
#include "cuda/row_views.h"

namespace pdavi::cuda {

using formulas::PairStatistic;

constexpr int kMaxInlineKernels = 64;  // in a launch's arguments, and in shared memory

struct KernelParameters {
  double scale;
  formulas::KernelKind kind;
  bool relative;
};

// A kernel whose bandwidth is resolved for one entry of the batch.
template <class T>
struct alignas(2 * sizeof(T)) KernelTerm {
  T rate;
  formulas::KernelKind kind;
};

PDAVI_INLINE bool is_dot_product_kind(formulas::KernelKind kind) {
  bool result = false;
  formulas::KernelFormulas::dispatch(
      kind, [&](auto formula) { result = decltype(formula)::kStatistic == PairStatistic::dot_product; });
  return result;
}

// Returns c σ² / k if that is a constant for `kind`, so that a stored k gives c. Otherwise returns 0.
PDAVI_INLINE double get_coefficient_to_value_ratio(formulas::KernelKind kind) {
  double ratio = 0;
  formulas::KernelFormulas::dispatch(kind, [&](auto formula) {
    using Formula = decltype(formula);
    if (Formula::kIsExponential && Formula::kStatistic == PairStatistic::squared_distance)
      ratio = 2 * formulas::kLn2 * Formula::kRateFactor;
  });
  return ratio;
}

// A KernelSpec as a __grid_constant__ kernel argument.
template <class T>
struct KernelMixture {
  ArgumentArray<KernelParameters, kMaxInlineKernels> parameters;
  Matrix scales;  // (batch, kernels); if present, it replaces `parameters[i].scale`
  bool is_dot_product, has_relative_scale;
  KernelTerm<T>* overflow_terms;  // (blocks, kernels), if there are more than kMaxInlineKernels
  T* sigmas;                      // (batch, kernels) output, or null

  PDAVI_DEVICE Range get_all_kernels() const { return {0, parameters.size}; }

  static PDAVI_DEVICE KernelTerm<T>* get_shared_terms() {
    __shared__ KernelTerm<T> terms[kMaxInlineKernels];
    return terms;
  }

  // Returns this block's storage for a term of each kernel.
  PDAVI_DEVICE KernelTerm<T>* get_block_terms() const {
    return overflow_terms ? overflow_terms + blockIdx.x * parameters.size : get_shared_terms();
  }

  // Fills `terms` for the range `kernels`, one kernel per lane. One warp calls this.
  PDAVI_DEVICE void resolve_terms(Range kernels, Index entry, double mean_squared_distance, Index width,
                                  bool store_sigmas, KernelTerm<T>* terms) const {
    for (Index kernel = kernels.begin + get_lane_index(); kernel < kernels.end; kernel += kWarpSize) {
      const KernelParameters given = parameters[kernel];
      const double scale = scales.present ? load_element<double>(scales, entry, kernel) : given.scale;
      const double sigma = formulas::compute_bandwidth(scale, given.relative, mean_squared_distance);
      if (store_sigmas) sigmas[entry * parameters.size + kernel] = T(sigma);
      double rate = 0;
      formulas::KernelFormulas::dispatch(given.kind, [&](auto formula) {
        rate = formulas::compute_rate<decltype(formula)>(formulas::replace_zero_sigma(sigma), width);
      });
      // A finite rate gives equal rows the value f(0) under any σ.
      terms[kernel] = {T(formulas::clamp_max(rate, double(kMaxFinite<T>))), given.kind};
    }
  }
};

// Builds a KernelMixture for launches of up to `block_count` blocks, and owns its device memory. With at most
// kMaxInlineKernels kernels it neither allocates nor launches.
template <class T>
class KernelMixtureOwner {
 public:
  KernelMixtureOwner(Index stream, const KernelSpec& spec, Index block_count, void* sigmas) {
    std::vector<KernelParameters> parameters(spec.kinds.size());
    mixture_.scales = spec.scales.tensor;
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      parameters[index] = {mixture_.scales.present ? 0 : spec.scales.numbers[index], spec.kinds[index],
                           spec.relative[index]};
      mixture_.has_relative_scale |= spec.relative[index];
    }
    mixture_.is_dot_product = !spec.kinds.empty() && is_dot_product_kind(spec.kinds[0]);
    overflow_parameters_ = mixture_.parameters.assign(stream, parameters);
    if (mixture_.parameters.size > kMaxInlineKernels)
      overflow_terms_ = ScratchBuffer<KernelTerm<T>>(block_count * mixture_.parameters.size);
    mixture_.overflow_terms = overflow_terms_.get();
    mixture_.sigmas = static_cast<T*>(sigmas);
  }

  const KernelMixture<T>& get() const { return mixture_; }

 private:
  KernelMixture<T> mixture_{};
  ScratchBuffer<KernelParameters> overflow_parameters_;
  ScratchBuffer<KernelTerm<T>> overflow_terms_;
};

template <class T, int kPairCount>
struct KernelEvaluation {
  Vector<T, kPairCount> values, coefficients;
};

// Evaluates the sum of `terms[kernels]` at kPairCount statistics, with one dispatch on the kind for each kernel.
template <class T, int kPairCount>
PDAVI_DEVICE KernelEvaluation<T, kPairCount> evaluate_kernels(const KernelTerm<T>* terms, Range kernels,
                                                              bool is_dot_product,
                                                              const Vector<T, kPairCount>& statistics) {
  Vector<T, kPairCount> values{}, derivatives{};  // with respect to the statistic
#pragma unroll 1
  for (Index kernel = kernels.begin; kernel < kernels.end; ++kernel) {
    const KernelTerm<T> term = terms[kernel];
    formulas::KernelFormulas::dispatch(term.kind, [&](auto formula) {
      using Formula = decltype(formula);
      constexpr bool kTakesRoot = Formula::kStatistic == PairStatistic::distance;
#pragma unroll
      for (int i = 0; i < kPairCount; ++i) {
        const T argument = kTakesRoot ? Math::sqrt(statistics[i]) : statistics[i];
        const auto result = Formula::template compute_value_and_derivative<Math>(term.rate * argument);
        values[i] += result.value;
        if constexpr (kTakesRoot)
          derivatives[i] += term.rate * result.derivative * (T(0.5) * Math::reciprocal(argument));
        else derivatives[i] += term.rate * result.derivative;
      }
    });
  }
  // Equal rows contribute no gradient, although their derivative is infinite under a root or a very small σ.
#pragma unroll
  for (int i = 0; i < kPairCount; ++i)
    if (!is_dot_product) derivatives[i] = statistics[i] == 0 ? 0 : -2 * derivatives[i];
  return {values, derivatives};
}

}  // namespace pdavi::cuda
