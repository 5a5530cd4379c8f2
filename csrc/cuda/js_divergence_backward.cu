// Both gradients of the Jensen-Shannon divergence from one logarithm per (row, centre, column), with no atomics.
//
// A block processes 32 columns, one per lane, and a partition of the rows, 16 at a time in registers. The centres are
// distributed over its warps. A centre's sum over rows thus stays in one thread, and a row's sum over centres needs one
// exchange through shared memory.
#include "cuda/distributions.h"
#include "cuda/js_small.h"

namespace pdavi::cuda {
namespace {

template <class T>
constexpr int kRows = 64 / sizeof(T);
constexpr int kStagedClasses = 128;  // upstream gradients in shared memory at a time, for each row
// The rows are partitioned until there are this many blocks, or the centres' partial sums have this many elements.
constexpr Index kTargetBlockCount = 1024, kMaxPartialElements = 1 << 24;

// The derivatives are Σ g · (log2 2p - log2(p + q)). `center_derivatives` is (partitions, classes, width).
template <class T>
PDAVI_KERNEL(sizeof(T) == 8 ? 2 : 3)
sum_derivatives_kernel(Matrix grad, const T* x, const T* centers, Index width, Index partition_count, T* x_derivatives,
                       T* center_derivatives) {
  constexpr int kRowCount = kRows<T>;
  struct alignas(16) Upstream {
    T values[kRowCount + 4];  // padded to spread the transposing stores over the banks
  };
  __shared__ Upstream upstream[kStagedClasses];
  __shared__ T warp_sums[kWarpsPerBlock][kRowCount][kWarpSize];
  const Index rows = grad.rows, class_count = grad.columns, partition = blockIdx.x % partition_count;
  const Index column = blockIdx.x / partition_count * kWarpSize + get_lane_index();
  const bool in_bounds = column < width;

  // The first iteration runs even without rows, to write the centres' zeros.
  for (Index first_row = partition * kRowCount; first_row < rows || first_row == 0;
       first_row += partition_count * kRowCount) {
    T p[kRowCount], row_log[kRowCount], sums[kRowCount] = {};
#pragma unroll
    for (int i = 0; i < kRowCount; ++i) {
      p[i] = in_bounds && first_row + i < rows ? x[(first_row + i) * width + column] : 1;
      row_log[i] = formulas::compute_mixture_log<Math>(p[i], p[i]);
    }
    for (Index first_class = 0; first_class < class_count; first_class += kStagedClasses) {
      const int count = int(class_count - first_class < kStagedClasses ? class_count - first_class : kStagedClasses),
                staged_class = threadIdx.x % kStagedClasses;
      __syncthreads();
      if (staged_class < count)
        for (int i = threadIdx.x / kStagedClasses; i < kRowCount; i += kBlockSize / kStagedClasses)
          upstream[staged_class].values[i] =
              first_row + i < rows ? load_element<T>(grad, first_row + i, first_class + staged_class) : 0;
      __syncthreads();
      if (!in_bounds) continue;
      const T* center = centers + (first_class + get_warp_index()) * width + column;
      T* derivative = center_derivatives + (partition * class_count + first_class + get_warp_index()) * width + column;
      for (int j = get_warp_index(); j < count;
           j += kWarpsPerBlock, center += kWarpsPerBlock * width, derivative += kWarpsPerBlock * width) {
        const T q = *center, previous_sum = first_row == partition * kRowCount ? 0 : *derivative,
                center_log = formulas::compute_mixture_log<Math>(q, q);
        T center_sum = 0;
#pragma unroll
        for (int i = 0; i < kRowCount; ++i) {
          const T g = upstream[j].values[i], mixture_log_value = formulas::compute_mixture_log<Math>(p[i], q);
          sums[i] += g * (row_log[i] - mixture_log_value);
          center_sum += g * (center_log - mixture_log_value);
        }
        *derivative = previous_sum + center_sum;
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRowCount; ++i) warp_sums[get_warp_index()][i][get_lane_index()] = sums[i];
    __syncthreads();
    for (int i = get_warp_index(); i < kRowCount && in_bounds && first_row + i < rows; i += kWarpsPerBlock) {
      T sum = 0;
      for (int other = 0; other < kWarpsPerBlock; ++other) sum += warp_sums[other][i][get_lane_index()];
      x_derivatives[(first_row + i) * width + column] = sum;
    }
  }
}

// Sums one row's partitions and backpropagates the sum through the softmax.
template <class T>
PDAVI_DEVICE void store_row_gradient(const T* masses, T* derivatives, Index partition_count, bool from_logits,
                                     const Matrix& result, Index row) {
  const Index width = result.columns;
  masses += row * width, derivatives += row * width;
  T mean = 0;
  for (Index column = get_lane_index(); column < width; column += kWarpSize) {
    T sum = 0;
#pragma unroll 8
    for (Index partition = 0; partition < partition_count; ++partition)
      sum += derivatives[partition * result.rows * width + column];
    mean += masses[column] / T(width) * (derivatives[column] = sum * T(formulas::kLn2 / 2));
  }
  mean = reduce_sum(kWarpSize, mean);
  for (Index column = get_lane_index(); column < width; column += kWarpSize)
    store_element(result, row, column,
                  compute_input_gradient(derivatives[column], mean, masses[column], width, from_logits));
}

// One warp per row, with the centres first.
template <class T>
PDAVI_KERNEL(2)
store_gradients_kernel(const T* x, const T* centers, T* x_derivatives, T* center_derivatives, Index partition_count,
                       bool from_logits, Matrix grad_x, Matrix grad_centers) {
  const Index row = get_global_warp_index(), class_count = grad_centers.rows;
  if (row < class_count)
    store_row_gradient(centers, center_derivatives, partition_count, from_logits, grad_centers, row);
  else if (row < class_count + grad_x.rows)
    store_row_gradient(x, x_derivatives, 1, from_logits, grad_x, row - class_count);
}

}  // namespace

void js_divergence_backward(Index stream, In grad, In x, In centers, bool from_logits, Out grad_x, Out grad_centers) {
  const Index width = x.columns, stripe_count = ceil_div(width, kWarpSize);
  if (width == 0) return;
  if (is_small_js(x, centers))
    return launch_small_js_divergence_backward(stream, grad, x, centers, from_logits, grad_x, grad_centers);
  dispatch_accumulator_type(x, [&](auto zero) {
    using T = decltype(zero);
    const Index max_partitions = kMaxPartialElements / std::max<Index>(centers.rows * width, 1);
    const Index partition_count =
        std::max<Index>(std::min({ceil_div(x.rows, kRows<T>), kTargetBlockCount / stripe_count, max_partitions}), 1);
    const MassBuffer<T> masses(centers, x.rows);
    const ScratchBuffer<T> derivatives((x.rows + partition_count * centers.rows) * width);
    T *x_derivatives = derivatives.get(), *center_derivatives = x_derivatives + x.rows * width;
    masses.compute(stream, x, centers, from_logits);
    launch_kernel(sum_derivatives_kernel<T>, partition_count * stripe_count, stream, grad, masses.get_x(),
                  masses.get_centers(), width, partition_count, x_derivatives, center_derivatives);
    launch_kernel(store_gradients_kernel<T>, ceil_div(x.rows + centers.rows, kWarpsPerBlock), stream, masses.get_x(),
                  masses.get_centers(), x_derivatives, center_derivatives, partition_count, from_logits, grad_x,
                  grad_centers);
  });
}

}  // namespace pdavi::cuda
