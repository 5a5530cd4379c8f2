// A product over layers of kernel mixtures, with each layer's rows packed for it.
#pragma once

#include <vector>

#include "cpu/pairwise/kernel_mixture.h"
#include "kernels.h"

namespace pdavi::PDAVI_ISA {

// The kernels of one batch entry. They form one layer unless `split_layers` was called.
class KernelParameters {
 public:
  // For a forward call, which writes each σ to the entry's row of `sigmas`.
  KernelParameters(const KernelSpec& spec, Out sigmas, Index entry = 0)
      : kinds_(spec.kinds), spec_(&spec), sigmas_(sigmas.get_row(entry)), scales_(spec.scales.tensor.get_row(entry)) {}
  // For a backward call, which reads them from there.
  KernelParameters(const KernelKinds& kinds, In sigmas, Index entry = 0)
      : kinds_(kinds), scales_(sigmas.get_row(entry)) {}

  KernelParameters split_layers(const std::vector<Index>& widths, const std::vector<Index>& counts) const {
    KernelParameters result = *this;
    result.widths_ = &widths, result.counts_ = &counts;
    return result;
  }
  KernelParameters select_kernels(Index first, Index count) const {
    KernelParameters result = *this;
    result.first_kernel_ = first, result.kernel_count_ = count;
    return result;
  }

  Index count_layers() const { return widths_ ? Index(widths_->size()) : 1; }
  Index get_width(Index layer, Index total_width) const { return widths_ ? (*widths_)[layer] : total_width; }
  Index count_kernels(Index layer) const { return counts_ ? (*counts_)[layer] : kernel_count_; }
  formulas::KernelKind get_kind(Index kernel) const { return kinds_[first_kernel_ + kernel]; }

  // Returns the kernel's σ, which a forward call also outputs.
  double resolve_sigma(Index kernel, double mean_squared_distance) const {
    kernel += first_kernel_;
    const double scale = scales_.present ? get_element<double>(scales_, kernel) : spec_->scales.numbers[kernel];
    if (!spec_) return scale;
    const double sigma = formulas::compute_bandwidth(scale, spec_->relative[kernel], mean_squared_distance);
    set_element(sigmas_, kernel, sigma);
    return sigma;
  }

 private:
  const KernelKinds& kinds_;
  const KernelSpec* spec_ = nullptr;
  Matrix sigmas_, scales_;
  const std::vector<Index>*widths_ = nullptr, *counts_ = nullptr;
  Index first_kernel_ = 0, kernel_count_ = Index(kinds_.size());
};

template <class T>
struct KernelLayer {
  PackedRows<T> rows;
  KernelMixture<T> mixture;
  Index first_column;
  double mean_squared_distance;  // of the scaled rows
};

template <class T>
struct JointKernel {
  PairDomain domain;
  std::vector<KernelLayer<T>> layers;
  // Values of the kernel that describe a symmetric domain:
  double typical_value = 1;   // at the mean squared distance or the mean dot product
  double zero_value = 1;      // at a statistic of 0
  double diagonal_value = 1;  // between a row of the mean squared norm and itself
  double error_scale = 1;     // a pair's rounding error is about this times the epsilon of T

  // `layouts` is a union of RowLayout flags.
  JointKernel(Index max_threads, In x, In y, const PairDomain& domain, const KernelParameters& parameters, int layouts,
              Scratch& scratch);

  bool is_dot_product() const { return layers[0].rows.form == ProductForm::dot_product; }
  // For formulas::compute_mmd_noise_floor. The diagonal of a kernel of dot products may exceed the other two by far.
  double get_magnitude() const {
    return std::max({std::abs(zero_value), std::abs(typical_value), std::abs(diagonal_value)});
  }
};

}  // namespace pdavi::PDAVI_ISA
