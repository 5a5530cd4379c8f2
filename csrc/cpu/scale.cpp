// Scales a stored gradient. The factor is usually 1, and then no memory is accessed.
#include "cpu/operations.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace pdavi::PDAVI_ISA {

void scale_in_place(Index max_threads, In factor, Out values) {
  constexpr Index kChunkSize = 1024;
  const float scale = get_element<float>(factor, 0);
  if (scale == 1) return;
  const Matrix flat = values.flattened();
  const int thread_count = choose_thread_count(max_threads, 2.0 * double(flat.columns) / kLanes<float>);
  for_each_partition(thread_count, flat.columns, kChunkSize, [&](int, Index begin, Index end) {
    float buffer[kChunkSize];
    for (Index first = begin; first < end; first += kChunkSize) {
      const Index count = std::min(kChunkSize, end - first);
      const float* input = read_row(flat, 0, first, count, buffer);
      write_row(flat, 0, first, count, buffer, [&](float* result) PDAVI_LAMBDA {
        for_each_vector<float>(0, count,
                               [&](auto slice) PDAVI_LAMBDA { slice.store(result, slice.load(input) * scale); });
      });
    }
  });
}

}  // namespace pdavi::PDAVI_ISA
