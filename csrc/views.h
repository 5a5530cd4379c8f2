// What the kernels know of a tensor: a pointer, a shape, strides and a dtype. Nothing here links torch.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PDAVI_INLINE __host__ __device__ __forceinline__
#else
#define PDAVI_INLINE inline __attribute__((always_inline))
#endif

namespace pdavi {

using Index = std::int64_t;

enum class DType { float32, float64, bfloat16, float16, int64 };

// A vector is one row. A 0-d tensor is one element with strides 0, so it can be read at any index. None has no rows.
// A 3-d tensor is a batch of matrices, and a batch of vectors is a matrix.
struct Matrix {
  void* data = nullptr;
  Index rows = 0, columns = 0;
  Index row_stride = 0, column_stride = 0;  // in elements
  DType dtype = DType::float32;
  bool present = false;
  Index batch_size = 1, batch_stride = 0;

  PDAVI_INLINE Index element_bytes() const {
    return dtype == DType::float32 ? 4 : dtype == DType::float64 || dtype == DType::int64 ? 8 : 2;
  }
  PDAVI_INLINE void* address(Index row, Index column) const {
    return static_cast<char*>(data) + (row * row_stride + column * column_stride) * element_bytes();
  }
  PDAVI_INLINE Matrix transposed() const {
    return {data, columns, rows, column_stride, row_stride, dtype, present, batch_size, batch_stride};
  }
  // One matrix of a batch of matrices.
  PDAVI_INLINE Matrix get_batch_entry(Index entry) const {
    void* start = static_cast<char*>(data) + entry * batch_stride * element_bytes();
    return {start, rows, columns, row_stride, column_stride, dtype, present};
  }
  // One vector of a batch of vectors. An unbatched vector has the row stride 0, so it serves every entry.
  PDAVI_INLINE Matrix get_row(Index row) const { return row_range(row, present); }
  // A contiguous matrix as one row.
  PDAVI_INLINE Matrix flattened() const { return {data, 1, rows * columns, 0, 1, dtype, present}; }
  PDAVI_INLINE Matrix row_range(Index first, Index count) const {
    return {address(first, 0), count, columns, row_stride, column_stride, dtype, present};
  }
  PDAVI_INLINE Matrix column_range(Index first, Index count) const {
    return {address(0, first), rows, count, row_stride, column_stride, dtype, present};
  }
};

// A setting that users may give as a number or as a tensor.
struct Setting {
  double number = 0;
  Matrix tensor;
};

enum class Reduction { none, sum, mean, weighted_mean };

}  // namespace pdavi
