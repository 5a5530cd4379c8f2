// Entropy of rows of probabilities.
#include "formulas/entropy.h"

#include "cpu/memory.h"
#include "cpu/operations.h"
#include "cpu/rows.h"
#include "cpu/simd_math.h"
#include "cpu/threads.h"

namespace pdavi::PDAVI_ISA {
namespace {

constexpr Index kBlockElements = 2048;

// Calls `body(first row, rows, their contiguous values, a buffer of that size)`. Narrow rows thus share vectors.
template <class T, class Body>
void for_each_block(Index max_threads, In probabilities, Body body) {
  const Index classes = probabilities.columns, block_rows = divide_up(kBlockElements, std::max<Index>(classes, 1));
  const int thread_count =
      choose_thread_count(max_threads, double(probabilities.rows) * (10 + 12.0 * classes / kLanes<T>));
  Scratch scratch;
  const PerWorker<T> input(scratch, thread_count, block_rows * classes),
      output(scratch, thread_count, block_rows * classes);
  const bool is_contiguous = probabilities.column_stride == 1 && probabilities.row_stride == classes;
  for_each_partition(thread_count, probabilities.rows, 1, [&](int worker, Index begin, Index end) {
    for (Index first = begin; first < end; first += block_rows) {
      const Index rows = std::min(block_rows, end - first);
      const T* values = input[worker];
      if (is_contiguous) values = read_row(probabilities, first, 0, rows * classes, input[worker]);
      else
        for (Index r = 0; r < rows; ++r) copy_row(probabilities, first + r, 0, classes, input[worker] + r * classes);
      body(first, rows, values, output[worker]);
    }
  });
}

}  // namespace

void entropy(Index max_threads, In probabilities, Out entropy) {
  dispatch_accumulator_type(probabilities, [&](auto zero) {
    using T = decltype(zero);
    const Index classes = probabilities.columns;
    for_each_block<T>(max_threads, probabilities, [&](Index first, Index rows, const T* p, T* terms) {
      for_each_vector<T>(0, rows * classes, [&](auto slice) PDAVI_LAMBDA {
        slice.store(terms, formulas::compute_entropy_term<Math, T>(slice.load(p)));
      });
      for (T *sum = static_cast<T*>(entropy.data) + first, *last = sum + rows; sum < last; ++sum, terms += classes)
        *sum = T(sum_vectors<T>(classes, [&](auto slice) PDAVI_LAMBDA { return slice.load(terms); }));
    });
  });
}

void entropy_backward(Index max_threads, In grad, In probabilities, Out grad_probabilities) {
  advise_huge_pages(grad_probabilities);
  dispatch_accumulator_type(probabilities, [&](auto zero) {
    using T = decltype(zero);
    const Index classes = probabilities.columns;
    for_each_block<T>(max_threads, probabilities, [&](Index first, Index rows, const T* p, T* buffer) {
      for (Index r = 0; r < rows; ++r) {
        const Vec<T> upstream = splat(get_element<T>(grad, first + r));
        for_each_vector<T>(0, classes, [&](auto slice) PDAVI_LAMBDA { slice.store(buffer + r * classes, upstream); });
      }
      write_row(grad_probabilities, first, 0, rows * classes, buffer, [&](T* result) PDAVI_LAMBDA {
        for_each_vector<T>(0, rows * classes, [&](auto slice) PDAVI_LAMBDA {
          slice.store(result, formulas::compute_entropy_gradient<Math, T>(slice.load(p), slice.load(buffer)));
        });
      });
    });
  });
}

}  // namespace pdavi::PDAVI_ISA
