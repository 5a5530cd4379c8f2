// Cross-entropy plus entropy. The forward kernel can also write the gradient, for one read and one write in total.
#include "cuda/device_math.h"
#include "cuda/reductions.h"
#include "cuda/row_streaming.h"
#include "formulas/cross_entropy.h"

namespace pdavi::cuda {
namespace {

using formulas::SoftmaxStatistics;

// Sums of exp z and z exp z, z = logit - peak, rescaled when the peak rises. Terms at the peak are counted separately.
template <class T>
struct OnlineSoftmax {
  T peak = -kMaxFinite<T>, tie_count = 0, below_peak_sum = 0, moment = 0;

  PDAVI_DEVICE void raise_peak(T new_peak) {
    if (new_peak == peak) return;
    const T shift = formulas::clamp_shifted_logit<T>(peak - new_peak), scale = Math::exp2(shift * T(formulas::kLog2E));
    below_peak_sum = (below_peak_sum + tie_count) * scale;
    moment = moment * scale + shift * below_peak_sum;
    tie_count = 0;
    peak = new_peak;
  }

  PDAVI_DEVICE void add(T logit) {
    const T shifted = formulas::clamp_shifted_logit<T>(logit - peak),
            weight = Math::exp2(shifted * T(formulas::kLog2E));
    if (shifted == 0) tie_count += 1;
    else below_peak_sum += weight;
    moment += weight * shifted;
  }

  template <class Element>
  PDAVI_DEVICE void add(const Pack<Element>& pack) {
    T pack_peak = peak;
#pragma unroll
    for (int i = 0; i < Pack<Element>::kSize; ++i) pack_peak = fmax(pack_peak, T(pack.values[i]));
    raise_peak(pack_peak);
#pragma unroll
    for (int i = 0; i < Pack<Element>::kSize; ++i) add(T(pack.values[i]));
  }

  PDAVI_DEVICE SoftmaxStatistics<T> reduce_statistics(int group_size) {
    raise_peak(reduce_max(group_size, peak));
    const T total_ties = reduce_sum(group_size, tie_count), total_below_peak = reduce_sum(group_size, below_peak_sum),
            total_moment = reduce_sum(group_size, moment);
    const T rest = total_ties == 0 ? T(NAN) : total_below_peak + (total_ties - 1);  // no finite peak
    return {peak, rest, total_moment / (1 + rest)};
  }
};

template <class T>
struct RowTarget {
  Index label;  // -1 if it is ignored or out of range
  T weight;     // 0 if ignored, NaN if out of range
  formulas::RowWeights<T> weights;

  PDAVI_DEVICE RowTarget(const CrossEntropyInputs& inputs, Index row) {
    const Index target_index = get_element<Index>(inputs.target, 0, row), class_count = inputs.logits.columns;
    const bool ignored = target_index == inputs.ignore_index;
    label = !ignored && target_index >= 0 && target_index < class_count ? target_index : -1;
    weight = ignored ? 0 : label < 0 ? T(NAN) : load_weight<T>(inputs.class_weight, label);
    weights = formulas::compute_row_weights(ignored, load_weight<T>(inputs.sample_weight, row), weight,
                                            load_setting<T>(inputs.entropy_weight, row), T(inputs.label_smoothing),
                                            class_count);
  }
};

// Σ w_c, which only label smoothing needs. The whole block calls this.
template <class T>
PDAVI_DEVICE T sum_class_weights(const CrossEntropyInputs& inputs) {
  if (!inputs.class_weight.present) return T(inputs.logits.columns);
  T sum = 0;
  for (Index column = threadIdx.x; column < inputs.logits.columns; column += kBlockSize)
    sum += load_weight<T>(inputs.class_weight, column);
  return reduce_sum(kBlockSize, sum);
}

// Σ w_target over the rows of block `block` of `block_count`.
PDAVI_DEVICE double sum_target_weights(const CrossEntropyInputs& inputs, Index block, Index block_count) {
  double sum = 0;
  for (Index row = block * kBlockSize + threadIdx.x; row < inputs.logits.rows; row += block_count * kBlockSize)
    sum += RowTarget<double>(inputs, row).weight;
  return reduce_sum(kBlockSize, sum);
}

// The weighted mean's divisor is needed before the first gradient. Each block computes it from up to this many labels.
// For more, a separate launch computes partial sums first.
constexpr Index kLabelsPerBlock = 2 * kBlockSize;
constexpr int kPartialSumCount = kWarpSize;

PDAVI_KERNEL(2)
sum_target_weights_kernel(CrossEntropyInputs inputs, double* partial_sums) {
  const double sum = sum_target_weights(inputs, blockIdx.x, kPartialSumCount);
  if (threadIdx.x == 0) partial_sums[blockIdx.x] = sum;
}

// `transform_row(result, function)` must store the function of each logit and its column.
template <bool kSmooth, class Element, class T, class TransformRow>
PDAVI_DEVICE void store_row_gradient(const CrossEntropyInputs& inputs, const RowStream<Element>& logits,
                                     const RowStream<Element>& result, int group_size, const RowTarget<T>& target,
                                     T peak, const formulas::RowGradient<T>& gradient, TransformRow transform_row) {
  const auto compute_gradient = [&](Element logit, Index column) {
    const T value = gradient.template compute_class_gradient<Math>(T(logit) - peak);
    if (!kSmooth || column < 0 || column >= logits.columns) return value;
    return value - gradient.smoothing_coefficient * load_weight<T>(inputs.class_weight, column);
  };
  transform_row(result, compute_gradient);
  if (target.label < 0 || !logits.owns_column(target.label, group_size)) return;
  // The thread that wrote the target's pack corrects the target's element.
  const Element logit = logits[target.label];
  result[target.label] =
      Element(gradient.compute_target_gradient(compute_gradient(logit, target.label), T(logit) - peak, target.weight));
}

template <class T>
struct LossOutputs {
  Reduction reduction;
  T* loss;
  SoftmaxStatistics<T>* statistics;
  Matrix gradient;
  double* partial_losses;  // one for each block, if there are several to add
};

template <class Element, bool kGradient, bool kSmooth>
PDAVI_KERNEL(sizeof(Element) == 8 || (kGradient && kSmooth) ? 2 : 3)
compute_loss_kernel(CrossEntropyInputs inputs, int group_size, const double* partial_weight_sums,
                    LossOutputs<Accumulator<Element>> outputs) {
  using T = Accumulator<Element>;
  const int index_in_group = get_index_in_group(group_size);
  const T class_weight_sum = kSmooth ? sum_class_weights<T>(inputs) : 0;
  double target_weight_sum = 0, total = 0;
  if (outputs.reduction == Reduction::weighted_mean)
    target_weight_sum = partial_weight_sums ? reduce_sum(kPartialSumCount, partial_weight_sums[get_lane_index()])
                                            : sum_target_weights(inputs, 0, 1);
  const T divisor = T(formulas::compute_loss_divisor(outputs.reduction, inputs.logits.rows, target_weight_sum)),
          upstream = 1 / divisor;
  for_each_row(inputs.logits.rows, group_size, [&](Index row, bool exists) {
    const RowStream<Element> logits(inputs.logits, row);
    const RowTarget<T> target(inputs, row);  // constructed early, so that its loads overlap those of the row
    OnlineSoftmax<T> sums;
    const auto last_packs =
        logits.for_each_pack(group_size, Element(-INFINITY), [&](const Pack<Element>& pack, Index) { sums.add(pack); });
    const SoftmaxStatistics<T> softmax = sums.reduce_statistics(group_size);
    if (kGradient && exists)
      store_row_gradient<kSmooth>(
          inputs, logits, RowStream<Element>(outputs.gradient, row), group_size, target, softmax.peak,
          formulas::RowGradient<T>(softmax, target.weights, class_weight_sum, upstream),
          [&](const auto& result, auto function) { logits.transform_again(result, group_size, last_packs, function); });
    T weighted_shifted = 0;
    if (kSmooth) {  // a second pass, over a row that is now in the cache
      for (Index column = index_in_group; column < logits.columns; column += group_size)
        weighted_shifted += load_weight<T>(inputs.class_weight, column) * (T(logits[column]) - softmax.peak);
      weighted_shifted = reduce_sum(group_size, weighted_shifted);
    }
    if (index_in_group != 0 || !exists) return;
    const bool has_label = target.label >= 0;
    const T shifted_target = has_label ? T(logits[target.label]) - softmax.peak : 0;
    const T loss = formulas::compute_row_loss(softmax, log1p(softmax.remainder_sum), target.weights, shifted_target,
                                              class_weight_sum, has_label ? weighted_shifted : 0);
    outputs.statistics[row] = softmax;
    if (outputs.reduction == Reduction::none) outputs.loss[row] = loss;
    total += loss;
  });
  total = reduce_sum(kBlockSize, total) / divisor;
  if (threadIdx.x != 0) return;
  if (blockIdx.x == 0) outputs.statistics[inputs.logits.rows] = {divisor, divisor, divisor};
  if (outputs.partial_losses) outputs.partial_losses[blockIdx.x] = total;
  else if (outputs.reduction != Reduction::none) *outputs.loss = T(total);
}

PDAVI_KERNEL(2)
sum_losses_kernel(const double* partial_losses, Index count, Matrix loss) {
  double total = 0;
  for (Index i = threadIdx.x; i < count; i += kBlockSize) total += partial_losses[i];
  total = reduce_sum(kBlockSize, total);
  if (threadIdx.x == 0) store_element(loss, 0, 0, total);
}

template <class Element, bool kSmooth>
PDAVI_KERNEL(sizeof(Element) == 8 ? 2 : 3)
compute_gradient_kernel(CrossEntropyInputs inputs, int group_size, Matrix grad,
                        const SoftmaxStatistics<Accumulator<Element>>* statistics, Matrix grad_logits) {
  using T = Accumulator<Element>;
  const T class_weight_sum = kSmooth ? sum_class_weights<T>(inputs) : 0,
          inverse_divisor = 1 / statistics[inputs.logits.rows].peak;
  for_each_row(inputs.logits.rows, group_size, [&](Index row, bool exists) {
    if (!exists) return;
    const RowStream<Element> logits(inputs.logits, row);
    const RowTarget<T> target(inputs, row);
    const formulas::RowGradient<T> gradient(statistics[row], target.weights, class_weight_sum,
                                            load_weight<T>(grad, row) * inverse_divisor);
    store_row_gradient<kSmooth>(
        inputs, logits, RowStream<Element>(grad_logits, row), group_size, target, statistics[row].peak, gradient,
        [&](const auto& result, auto function) { logits.transform(result, group_size, function); });
  });
}

template <class Element>
auto select_loss_kernel(bool with_gradient, bool smooth) {
  if constexpr (std::is_same_v<Element, float> || std::is_same_v<Element, __nv_bfloat16>)
    if (with_gradient)
      return smooth ? compute_loss_kernel<Element, true, true> : compute_loss_kernel<Element, true, false>;
  return smooth ? compute_loss_kernel<Element, false, true> : compute_loss_kernel<Element, false, false>;
}

}  // namespace

void cross_entropy_entropy(Index stream, const CrossEntropyInputs& inputs, Reduction reduction, bool with_gradient,
                           Out loss, Out statistics, Out gradient) {
  dispatch_element_type(inputs.logits, [&](auto zero) {
    using Element = decltype(zero);
    using T = Accumulator<Element>;
    const auto [group_size, block_count] = RowPlan<Element>(inputs.logits);
    const bool has_partial_sums = block_count > 1 && reduction != Reduction::none;
    const ScratchBuffer<double> scratch(has_partial_sums ? block_count + kPartialSumCount : 0);
    double* partial_weight_sums = nullptr;
    if (has_partial_sums && reduction == Reduction::weighted_mean && inputs.logits.rows > kLabelsPerBlock)
      launch_kernel(sum_target_weights_kernel, kPartialSumCount, stream, inputs,
                    partial_weight_sums = scratch.get() + block_count);
    const LossOutputs<T> outputs{reduction, static_cast<T*>(loss.data),
                                 static_cast<SoftmaxStatistics<T>*>(statistics.data), gradient, scratch.get()};
    launch_kernel(select_loss_kernel<Element>(with_gradient, inputs.label_smoothing != 0), block_count, stream, inputs,
                  group_size, partial_weight_sums, outputs);
    if (has_partial_sums) launch_kernel(sum_losses_kernel, 1, stream, scratch.get(), block_count, loss);
  });
}

void cross_entropy_entropy_backward(Index stream, In grad, In statistics, const CrossEntropyInputs& inputs,
                                    Out grad_logits) {
  dispatch_element_type(inputs.logits, [&](auto zero) {
    using Element = decltype(zero);
    const auto [group_size, block_count] = RowPlan<Element>(inputs.logits);
    launch_kernel(
        inputs.label_smoothing != 0 ? compute_gradient_kernel<Element, true> : compute_gradient_kernel<Element, false>,
        block_count, stream, inputs, group_size, grad,
        static_cast<const SoftmaxStatistics<Accumulator<Element>>*>(statistics.data), grad_logits);
  });
}

}  // namespace pdavi::cuda
