// Scales a stored gradient in place. The factor is usually 1, and the kernel then exits without accessing the gradient.
#include "cuda/row_streaming.h"
#include "formulas/constants.h"

namespace pdavi::cuda {
namespace {

// Eight for each multiprocessor of an H100: enough to occupy it, and few enough to exit in one wave.
constexpr Index kMaxBlocks = 1056;

template <class Element>
constexpr Index kSegmentSize = kBlockSize * kPacksPerIteration<Element> * Pack<Element>::kSize;

template <class Element>
PDAVI_KERNEL(3)
scale_kernel(Matrix factor, Matrix flat_values) {
  const float multiplier = load_element<float>(factor, 0, 0);
  if (multiplier == 1) return;
  for (Index begin = blockIdx.x * kSegmentSize<Element>; begin < flat_values.columns;
       begin += gridDim.x * kSegmentSize<Element>) {
    const RowStream<Element> segment(
        flat_values.column_range(begin, formulas::clamp_max(flat_values.columns - begin, +kSegmentSize<Element>)), 0);
    segment.transform(segment, kBlockSize, [&](Element value, Index) { return float(value) * multiplier; });
  }
}

}  // namespace

void scale_in_place(Index stream, In factor, Out values) {
  const Matrix flat_values = values.flattened();
  const auto launch_scale = [&](auto zero) {
    using Element = decltype(zero);
    launch_kernel(scale_kernel<Element>, std::min(ceil_div(flat_values.columns, kSegmentSize<Element>), kMaxBlocks),
                  stream, factor, flat_values);
  };
  if (values.dtype == DType::float32) launch_scale(float{});
  else launch_scale(__nv_bfloat16{});
}

}  // namespace pdavi::cuda
