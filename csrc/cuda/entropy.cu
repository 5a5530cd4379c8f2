// Entropy of probabilities.
#include "cuda/device_math.h"
#include "cuda/reductions.h"
#include "cuda/row_streaming.h"
#include "formulas/entropy.h"

namespace pdavi::cuda {
namespace {

template <class Element>
PDAVI_KERNEL(2)
compute_entropy_kernel(Matrix probabilities, int group_size, Accumulator<Element>* result) {
  using T = Accumulator<Element>;
  for_each_row(probabilities.rows, group_size, [&](Index row, bool exists) {
    T sum = 0;
    RowStream<Element>(probabilities, row)
        .for_each_pack(group_size, Element(0.f), [&](const Pack<Element>& pack, Index) {
          T partial_sum = 0;
#pragma unroll
          for (int i = 0; i < Pack<Element>::kSize; ++i)
            partial_sum += formulas::compute_entropy_term<Math, T>(T(pack.values[i]));
          sum += partial_sum;
        });
    sum = reduce_sum(group_size, sum);
    if (exists && get_index_in_group(group_size) == 0) result[row] = sum;
  });
}

template <class Element>
PDAVI_KERNEL(2)
compute_entropy_gradient_kernel(Matrix grad, Matrix probabilities, int group_size, Matrix result) {
  using T = Accumulator<Element>;
  for_each_row(probabilities.rows, group_size, [&](Index row, bool exists) {
    if (!exists) return;
    const T upstream = load_weight<T>(grad, row);
    RowStream<Element>(probabilities, row)
        .transform(RowStream<Element>(result, row), group_size,
                   [&](Element p, Index) { return formulas::compute_entropy_gradient<Math, T>(T(p), upstream); });
  });
}

}  // namespace

void entropy(Index stream, In probabilities, Out result) {
  dispatch_element_type(probabilities, [&](auto zero) {
    using Element = decltype(zero);
    const RowPlan<Element> plan(probabilities);
    launch_kernel(compute_entropy_kernel<Element>, plan.block_count, stream, probabilities, plan.group_size,
                  static_cast<Accumulator<Element>*>(result.data));
  });
}

void entropy_backward(Index stream, In grad, In probabilities, Out result) {
  dispatch_element_type(probabilities, [&](auto zero) {
    const RowPlan<decltype(zero)> plan(probabilities);
    launch_kernel(compute_entropy_gradient_kernel<decltype(zero)>, plan.block_count, stream, grad, probabilities,
                  plan.group_size, result);
  });
}

}  // namespace pdavi::cuda
