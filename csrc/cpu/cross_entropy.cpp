// Cross-entropy plus entropy. Forward reads each row from memory once and keeps three numbers. It can write the
// gradient too, from exponentials that are still cached; a separate backward pass recomputes them from those numbers.
#include "formulas/cross_entropy.h"

#include <stdexcept>
#include <string>

#include "cpu/memory.h"
#include "cpu/operations.h"
#include "cpu/rows.h"
#include "cpu/simd_math.h"
#include "cpu/threads.h"

namespace pdavi::PDAVI_ISA {
namespace {

using formulas::SoftmaxStatistics;

constexpr Index kPrefetchBytes = 4096;
// This many z and exp z stay in the L1 cache until their gradient is written.
constexpr Index kGroupElements = 2048;

// The inputs, with the labels checked and the class weights made contiguous.
template <class T>
struct Batch : CrossEntropyInputs {
  Index rows = logits.rows, class_count = logits.columns;
  int thread_count;
  T* smoothing_weights = nullptr;  // (classes,), with label smoothing only
  T class_weight_sum = 0;

  Batch(Index max_threads, const CrossEntropyInputs& inputs, Scratch& scratch) : CrossEntropyInputs(inputs) {
    thread_count = choose_thread_count(std::clamp<Index>(rows, 1, max_threads),
                                       double(rows) * (60 + 6.0 * class_count / kLanes<T>));
    for (Index row = 0; row < rows; ++row)
      if (get_label(row) != ignore_index && (get_label(row) < 0 || get_label(row) >= class_count))
        throw std::out_of_range("target holds " + std::to_string(get_label(row)) + ", outside the " +
                                std::to_string(class_count) + " classes");
    if (label_smoothing == 0) return;
    smoothing_weights = scratch.allocate<T>(class_count);
    if (class_weight.present) copy_row(class_weight, 0, 0, class_count, smoothing_weights);
    else std::fill_n(smoothing_weights, class_count, T(1));
    class_weight_sum =
        T(sum_vectors<T>(class_count, [&](auto slice) PDAVI_LAMBDA { return slice.load(smoothing_weights); }));
  }

  Index get_label(Index row) const { return static_cast<const Index*>(target.data)[row * target.column_stride]; }
  bool is_ignored(Index row) const { return get_label(row) == ignore_index; }
  T get_target_weight(Index row) const { return is_ignored(row) ? 0 : get_element<T>(class_weight, get_label(row)); }

  PDAVI_INLINE formulas::RowWeights<T> get_row_weights(Index row) const {
    return formulas::compute_row_weights(is_ignored(row), get_element<T>(sample_weight, row), get_target_weight(row),
                                         get_element<T>(entropy_weight, row), T(label_smoothing), class_count);
  }

  double compute_divisor(Reduction reduction) const {
    double sum = 0;
    if (reduction == Reduction::weighted_mean)
      for (Index row = 0; row < rows; ++row) sum += get_target_weight(row);
    return formulas::compute_loss_divisor(reduction, rows, sum);
  }

  // `compute_class_gradients(slice)` gives `gradient.compute_class_gradient` for one vector of the row.
  template <class ComputeClassGradients>
  PDAVI_INLINE void write_gradient(Out output, Index row, T* buffer, const formulas::RowGradient<T>& gradient,
                                   T shifted_target, ComputeClassGradients compute_class_gradients) const {
    const T* smoothing = smoothing_weights;
    write_row(output, row, 0, class_count, buffer, [&](T* result) PDAVI_LAMBDA {
      if (gradient.is_excluded) return void(std::fill_n(result, class_count, T(0)));
      for_each_vector<T>(0, class_count, [&](auto slice) PDAVI_LAMBDA {
        const Vec<T> value = compute_class_gradients(slice);
        slice.store(result, smoothing ? value - gradient.smoothing_coefficient * slice.load(smoothing) : value);
      });
      if (is_ignored(row)) return;
      result[get_label(row)] =
          gradient.compute_target_gradient(result[get_label(row)], shifted_target, get_target_weight(row));
    });
  }
};

// Softmax sums for as many rows as there are lanes. Each row's partial sums stay in a vector until the group is full,
// so that the horizontal additions, the division and the logarithm, which dominate for narrow rows, run once a group.
template <class T>
struct RowGroup {
  Vec<T> other_sums[kLanes<T>], maximum_sums[kLanes<T>],
      weighted_sums[kLanes<T>];  // Σ exp z below and at the maximum, and Σ z exp z
  T peak[kLanes<T>], shifted_target[kLanes<T>], weighted_shifted[kLanes<T>];

  // Also prefetches a later row, since the search for a row's maximum is too short to hide the memory latency.
  // `visit(slice, z, exp z)` is called for each vector.
  template <class Visit>
  PDAVI_INLINE void set_row(int slot, const T* logits, Index class_count, const char* prefetch_row, Index element_bytes,
                            Visit visit) {
    const T row_maximum = peak[slot] = find_maximum(logits, class_count);
    Vec<T> other_sum{}, weighted_sum{}, maximum_sum{};
    for (Index begin = 0; begin < class_count; begin += kSumVectors * kLanes<T>) {
      Vec<T> partial_other_sum{}, partial_weighted_sum{};
      for_each_vector<T>(begin, std::min(class_count, begin + kSumVectors * kLanes<T>), [&](auto slice) PDAVI_LAMBDA {
        __builtin_prefetch(prefetch_row + slice.offset * element_bytes, 0, 2);
        const Vec<T> shifted = formulas::clamp_shifted_logit<T>(slice.load(logits, -kInfinity<T>) - row_maximum);
        const Vec<T> weight = Math::exp2(shifted * T(formulas::kLog2E));
        visit(slice, shifted, weight);
        maximum_sum = shifted == 0 ? maximum_sum + weight : maximum_sum;
        partial_other_sum = shifted == 0 ? partial_other_sum : partial_other_sum + weight;
        partial_weighted_sum += weight * shifted;
      });
      other_sum += partial_other_sum;
      weighted_sum += partial_weighted_sum;
    }
    other_sums[slot] = other_sum;
    maximum_sums[slot] = maximum_sum;
    weighted_sums[slot] = weighted_sum;
  }
};

template <bool WithGradient, class T>
void compute_loss(Index max_threads, const CrossEntropyInputs& inputs, Reduction reduction, T* loss,
                  SoftmaxStatistics<T>* statistics, Out grad_logits) {
  Scratch scratch;
  const Batch<T> batch(max_threads, inputs, scratch);
  const Index class_count = batch.class_count, stride = round_up(class_count, kLanes<T>);
  const Index group_rows = WithGradient ? std::clamp<Index>(kGroupElements / stride, 1, kLanes<T>) : kLanes<T>;
  const PerWorker<T> buffer(scratch, batch.thread_count, class_count);
  const PerWorker<T> cached(scratch, batch.thread_count, WithGradient ? 2 * group_rows * stride : 0);
  const PerWorker<double> totals(scratch, batch.thread_count, 1);
  const double divisor = batch.compute_divisor(reduction);

  for_each_partition(batch.thread_count, batch.rows, 1, [&](int worker, Index begin, Index end) {
    double loss_sum = 0;
    const T upstream = T(1 / divisor);
    T *cached_shifted = cached[worker],
      *cached_exponentials = cached[worker] + (WithGradient ? group_rows * stride : 0);
    const Index element_bytes = batch.logits.column_stride == 1 ? batch.logits.element_bytes() : 0;
    const Index gradient_bytes = grad_logits.element_bytes();
    const Index prefetch_distance = divide_up(kPrefetchBytes, class_count * batch.logits.element_bytes());
    RowGroup<T> group{};
    for (Index first = begin; first < end; first += group_rows) {
      const int count = int(std::min(group_rows, end - first));
      for (int slot = 0; slot < count; ++slot) {
        const Index row = first + slot;
        const T* logits = read_row(batch.logits, row, 0, class_count, buffer[worker]);
        const void* prefetch_row = batch.logits.address(std::min(row + prefetch_distance, end - 1), 0);
        const char* destination = WithGradient ? static_cast<char*>(grad_logits.address(row, 0)) : nullptr;
        const auto visit = [&](auto slice, Vec<T> shifted, Vec<T> weight) PDAVI_LAMBDA {
          if (!WithGradient) return;
          __builtin_prefetch(destination + slice.offset * gradient_bytes, 1, 2);  // or the writes would wait for memory
          store(cached_shifted + slot * stride + slice.offset, shifted);
          store(cached_exponentials + slot * stride + slice.offset, weight);
        };
        group.set_row(slot, logits, class_count, static_cast<const char*>(prefetch_row), element_bytes, visit);
        const T peak = group.peak[slot];
        group.shifted_target[slot] = batch.is_ignored(row) ? 0 : logits[batch.get_label(row)] - peak;
        group.weighted_shifted[slot] = batch.is_ignored(row) || !batch.smoothing_weights
                                           ? 0
                                           : T(sum_vectors<T>(class_count, [&](auto slice) PDAVI_LAMBDA {
                                               return slice.load(batch.smoothing_weights) * (slice.load(logits) - peak);
                                             }));
      }
      const Vec<T> remainder_sum = sum_each_vector(group.other_sums) + (sum_each_vector(group.maximum_sums) - 1);
      const Vec<T> mean_shifted = sum_each_vector(group.weighted_sums) / (1 + remainder_sum),
                   log_sum = Math::log1p(remainder_sum);
      for (int slot = 0; slot < count; ++slot) {
        const Index row = first + slot;
        const SoftmaxStatistics<T> softmax =
            statistics[row] = {group.peak[slot], remainder_sum[slot], mean_shifted[slot]};
        const formulas::RowWeights<T> weights = batch.get_row_weights(row);
        const T value = formulas::compute_row_loss<T>(softmax, log_sum[slot], weights, group.shifted_target[slot],
                                                      batch.class_weight_sum, group.weighted_shifted[slot]);
        if (reduction == Reduction::none) loss[row] = value;
        loss_sum += value;
        if constexpr (WithGradient) {
          const formulas::RowGradient<T> gradient(softmax, weights, batch.class_weight_sum, upstream);
          const T *shifted = cached_shifted + slot * stride, *exponentials = cached_exponentials + slot * stride;
          batch.write_gradient(
              grad_logits, row, buffer[worker], gradient, group.shifted_target[slot], [&](auto slice) PDAVI_LAMBDA {
                return gradient.compute_class_gradient(load(shifted + slice.offset), load(exponentials + slice.offset));
              });
        }
      }
    }
    *totals[worker] = loss_sum;
  });

  double loss_sum = 0;
  for (int worker = 0; worker < batch.thread_count; ++worker) loss_sum += *totals[worker];
  statistics[batch.rows] = {T(divisor), T(divisor), T(divisor)};
  if (reduction != Reduction::none) *loss = T(loss_sum / divisor);
}

template <class T>
void compute_gradient(Index max_threads, In grad, const SoftmaxStatistics<T>* statistics,
                      const CrossEntropyInputs& inputs, Out grad_logits) {
  Scratch scratch;
  const Batch<T> batch(max_threads, inputs, scratch);
  const Index class_count = batch.class_count;
  const PerWorker<T> input(scratch, batch.thread_count, class_count), output(scratch, batch.thread_count, class_count);
  const T inverse_divisor = 1 / statistics[batch.rows].peak;

  for_each_partition(batch.thread_count, batch.rows, 1, [&](int worker, Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const T* logits = read_row(batch.logits, row, 0, class_count, input[worker]);
      const T peak = statistics[row].peak;
      const formulas::RowGradient<T> gradient(statistics[row], batch.get_row_weights(row), batch.class_weight_sum,
                                              get_element<T>(grad, row) * inverse_divisor);
      const T shifted_target = batch.is_ignored(row) ? 0 : logits[batch.get_label(row)] - peak;
      batch.write_gradient(grad_logits, row, output[worker], gradient, shifted_target, [&](auto slice) PDAVI_LAMBDA {
        return gradient.template compute_class_gradient<Math>(slice.load(logits, peak) - peak);
      });
    }
  });
}

}  // namespace

void cross_entropy_entropy(Index max_threads, const CrossEntropyInputs& inputs, Reduction reduction, bool with_gradient,
                           Out loss, Out statistics, Out gradient) {
  const auto compute = [&](auto zero, auto writes_gradient) {
    using T = decltype(zero);
    compute_loss<writes_gradient>(max_threads, inputs, reduction, static_cast<T*>(loss.data),
                                  static_cast<SoftmaxStatistics<T>*>(statistics.data), gradient);
  };
  advise_huge_pages(gradient);
  if (with_gradient) compute(0.0f, std::true_type{});
  else dispatch_accumulator_type(inputs.logits, [&](auto zero) { compute(zero, std::false_type{}); });
}

void cross_entropy_entropy_backward(Index max_threads, In grad, In statistics, const CrossEntropyInputs& inputs,
                                    Out grad_logits) {
  advise_huge_pages(grad_logits);
  dispatch_accumulator_type(inputs.logits, [&](auto zero) {
    compute_gradient(max_threads, grad, static_cast<const SoftmaxStatistics<decltype(zero)>*>(statistics.data), inputs,
                     grad_logits);
  });
}

}  // namespace pdavi::PDAVI_ISA
