#include "cpu/pairwise/joint_kernel.h"

#include "cpu/pairwise/moments.h"

namespace pdavi::PDAVI_ISA {

template <class T>
JointKernel<T>::JointKernel(Index max_threads, In x, In y, const PairDomain& domain, const KernelParameters& parameters,
                            int layouts, Scratch& scratch)
    : domain(domain) {
  layers.reserve(parameters.count_layers());
  for (Index layer = 0, column = 0, kernel = 0; layer < parameters.count_layers(); ++layer) {
    const Index width = parameters.get_width(layer, x.columns), term_count = parameters.count_kernels(layer);
    const ConcatenatedInputs inputs{x.column_range(column, width), y.column_range(column, width), domain.y_offset};
    const Moments<T> moments(max_threads, inputs.x, inputs.y, scratch);
    const double squared_distance =
        domain.is_symmetric ? moments.pooled_squared_distance : moments.cross_squared_distance;
    KernelTerm<T>* terms = scratch.allocate<KernelTerm<T>>(term_count);
    for (KernelTerm<T>* term = terms; term < terms + term_count; ++term, ++kernel) {
      term->kind = parameters.get_kind(kernel);
      term->sigma = formulas::replace_zero_sigma(parameters.resolve_sigma(kernel, squared_distance));
    }
    const AccuracyRequirements requirements =
        KernelMixture<T>::compute_requirements(terms, term_count, squared_distance);
    const PackedRows<T> rows(max_threads, inputs, domain, moments.mean, requirements, layouts, scratch);
    const KernelMixture<T> mixture(terms, term_count, rows.scale, width);
    layers.push_back({rows, mixture, column, squared_distance * rows.scale * rows.scale});
    column += width;

    zero_value *= mixture.compute_value(0);
    if (requirements.is_dot_product) {  // the only layer
      const double mean = moments.pooled_dot_product, variance = squared_distance / 2;
      typical_value = mixture.compute_value(mean);
      diagonal_value = mixture.compute_value(mean + variance);
      // Dot products deviate by at least variance / √width, and the kernel amplifies their own rounding error.
      error_scale = 4 * std::abs(mixture.compute_value(mean + variance / std::sqrt(std::max<double>(width, 1))));
    } else {
      typical_value *= mixture.compute_value(layers.back().mean_squared_distance);
      diagonal_value = zero_value;
      error_scale = std::abs(typical_value);
    }
  }
}

template struct JointKernel<float>;
template struct JointKernel<double>;

}  // namespace pdavi::PDAVI_ISA
