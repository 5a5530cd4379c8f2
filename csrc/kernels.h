// The native operations. pdavi_fast/backends/protocol/ says what each computes, and the bindings fetch each parameter
// and field from there by the name that it has here. Outputs are already allocated and contiguous.
#pragma once

#include <tuple>
#include <vector>

#include "formulas/kernels.h"
#include "views.h"

namespace pdavi {

using In = const Matrix&;
using Out = const Matrix&;

// Lets a struct be a parameter.
#define PDAVI_FIELDS(...)                              \
  static constexpr const char* kFields = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }

template <class T, class = void>
constexpr bool kHasFields = false;
template <class T>
constexpr bool kHasFields<T, std::void_t<decltype(T::kFields)>> = true;

// A list that users may give as numbers or as a tensor.
struct Settings {
  std::vector<double> numbers;
  Matrix tensor;
};

struct CrossEntropyInputs {
  Matrix logits, target, class_weight, sample_weight;
  Setting entropy_weight;
  Index ignore_index;
  double label_smoothing;
  PDAVI_FIELDS(logits, target, class_weight, sample_weight, entropy_weight, ignore_index, label_smoothing)
};

using KernelKinds = std::vector<formulas::KernelKind>;

// As in kernel_spec.py. A tensor of scales has a row for each entry of the batch.
struct KernelSpec {
  KernelKinds kinds;
  Settings scales;
  std::vector<bool> relative;
  PDAVI_FIELDS(kinds, scales, relative)
};

struct MmdInputs {
  Matrix x, y, x_weight, y_weight;
  KernelSpec spec;
  std::vector<Index> widths, counts;
  bool unbiased;
  double offset;
  bool with_gradient;
  PDAVI_FIELDS(x, y, x_weight, y_weight, spec, widths, counts, unbiased, offset, with_gradient)
};

struct KernelFormsInputs {
  Matrix x, y, values;
  double center;
  KernelSpec spec;
  std::vector<Index> widths, counts;
  bool biased;
  std::vector<Index> band;
  bool cross;
  PDAVI_FIELDS(x, y, values, center, spec, widths, counts, biased, band, cross)
};

struct KernelSumBackwardInputs {
  Matrix x, y, left, right;
  KernelKinds kinds;
  Matrix sigmas;
  std::vector<Index> widths, counts;
  bool biased;
  std::vector<Index> band;
  PDAVI_FIELDS(x, y, left, right, kinds, sigmas, widths, counts, biased, band)
};

struct PairedKernelSumsBackwardInputs {
  Matrix mixing, offsets, shifts, x, y;
  KernelKinds kinds;
  Matrix sigmas;
  std::vector<Index> counts;
  bool biased;
  std::vector<bool> needs_gradient;
  PDAVI_FIELDS(mixing, offsets, shifts, x, y, kinds, sigmas, counts, biased, needs_gradient)
};

// X(name, parameters) for each operation. Before those it takes the thread count on a CPU, and the stream on a GPU.
// clang-format off
#define PDAVI_OPERATIONS(X)                                                                                        \
  X(kernel_matrix, In x, In y, const KernelSpec& spec, Out kernel, Out sigmas)                                     \
  X(kernel_matrix_backward, In grad, In kernel, In x, In y, const KernelKinds& kinds, In sigmas, Out grad_x,       \
    Out grad_y)                                                                                                    \
  X(mmd, const MmdInputs& inputs, Out value, Out sigmas, Out gradient)                                             \
  X(kernel_product, In x, In y, In values, const KernelSpec& spec, Out sums, Out sigmas)                           \
  X(kernel_forms, const KernelFormsInputs& inputs, Out sums, Out sigmas)                                           \
  X(kernel_sum_backward, const KernelSumBackwardInputs& inputs, Out grad_x, Out grad_y)                            \
  X(paired_kernel_sums, In x, In y, const KernelSpec& spec, const std::vector<Index>& counts, bool biased,         \
    Out products, Out row_sums, Out shifts, Out sigmas)                                                            \
  X(paired_kernel_sums_backward, const PairedKernelSumsBackwardInputs& inputs, Out grad_x, Out grad_y)             \
  X(signed_columns, In x, In x_weights, In y_weights, Out values)                                                  \
  X(row_products, In a, In b, Out products)                                                                        \
  X(js_divergence, In x, In centers, bool from_logits, Out divergence)                                             \
  X(js_divergence_backward, In grad, In x, In centers, bool from_logits, Out grad_x, Out grad_centers)             \
  X(pseudo_label, In x, In centers, const Setting& temperature, const Setting& threshold, Out labels,              \
    Out confidence, Out class_mass)                                                                                \
  X(cross_entropy_entropy, const CrossEntropyInputs& inputs, Reduction reduction, bool with_gradient, Out loss,    \
    Out statistics, Out gradient)                                                                                  \
  X(cross_entropy_entropy_backward, In grad, In statistics, const CrossEntropyInputs& inputs, Out grad_logits)     \
  X(scale_in_place, In factor, Out values)                                                                         \
  X(entropy, In probabilities, Out entropies)                                                                      \
  X(entropy_backward, In grad, In probabilities, Out grad_probabilities)
// clang-format on

#define PDAVI_POINTER(name, ...) void (*name)(Index context, __VA_ARGS__);
struct Kernels {
  PDAVI_OPERATIONS(PDAVI_POINTER)
};

// Weak, so that an operation that a back end does not define is null in its table.
#define PDAVI_DECLARATION(name, ...) __attribute__((weak)) void name(Index context, __VA_ARGS__);
#define PDAVI_ENTRY(name, ...) name,

}  // namespace pdavi
