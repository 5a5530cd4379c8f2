// Moves a small set's rows between global memory, registers and shared memory, in chunks of kChunkWidth columns.
//
// The dtype is dispatched at run time, once for each fragment, so that one kernel serves float32 and both half dtypes.
#pragma once

#include "cuda/small_sets.h"

namespace pdavi::cuda {

constexpr int kThreadGridSize = 16;  // a block is a square grid of threads
constexpr int kVectorSize = 4;       // columns in one access
constexpr int kChunkWidth = kThreadGridSize * kVectorSize;
static_assert(kThreadGridSize * kThreadGridSize == kBlockSize && kChunkWidth >= kMaxSetRows);

using FloatVector = Vector<float, kVectorSize>;

// A warp covers 4 rows and 8 columns of the grid. Lanes i and i ^ 1 share a row, and lanes i and i ^ 2 share a column,
// so that a 16-byte read of shared memory at either index is a broadcast within each pair of lanes.
PDAVI_DEVICE int get_grid_row() {
  return int((threadIdx.x >> 1 & 1) | (threadIdx.x >> 3 & 2) | (threadIdx.x >> 4 & 12));
}
PDAVI_DEVICE int get_grid_column() { return int((threadIdx.x & 1) | (threadIdx.x >> 1 & 6) | (threadIdx.x >> 2 & 8)); }

// One chunk of every row, or a matrix of coefficients. The padding puts consecutive rows in different banks.
struct SetPanel {
  FloatVector vectors[kMaxSetRows][kThreadGridSize + 1];

  PDAVI_DEVICE float& operator()(int row, int column) {
    return vectors[row][column / kVectorSize][column % kVectorSize];
  }
};

// Calls `body` with a value of the element type of `dtype`, which is not float64.
template <class Body>
PDAVI_DEVICE void dispatch_set_element_type(DType dtype, Body body) {
  if (dtype == DType::float32) body(float{});
  else if (dtype == DType::bfloat16) body(__nv_bfloat16{});
  else body(__half{});
}

// Whether every vector of `matrix` is complete, contiguous and aligned.
PDAVI_DEVICE bool is_vector_aligned(const Matrix& matrix) {
  return matrix.column_stride == 1 && (matrix.columns | matrix.row_stride) % kVectorSize == 0 &&
         (reinterpret_cast<std::uintptr_t>(matrix.data) & (kVectorSize * matrix.element_bytes() - 1)) == 0;
}

// The type of one access to kVectorSize elements.
template <class Element>
using VectorBits = std::conditional_t<sizeof(Element) == 4, uint4, uint2>;

// A thread's part of a chunk: vector get_grid_column() of kRows consecutive rows.
template <int kRows>
struct Fragment {
  FloatVector rows[kRows];

  static PDAVI_DEVICE int get_first_row() { return get_grid_row() * kRows; }

  PDAVI_DEVICE void store_to_panel(SetPanel& panel) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) panel.vectors[get_first_row() + i][get_grid_column()] = rows[i];
  }

  // `matrix` is contiguous.
  PDAVI_DEVICE void store_to_matrix(const Matrix& matrix, int chunk_begin) const {
    const int row_count = int(matrix.rows) - get_first_row(), width = int(matrix.columns);
    const int column = chunk_begin + get_grid_column() * kVectorSize;
    if (column >= width) return;
    const bool is_aligned = is_vector_aligned(matrix);
    dispatch_set_element_type(matrix.dtype, [&](auto zero) {
      using Element = decltype(zero);
      Element* address = static_cast<Element*>(matrix.data) + (get_first_row() * width + column);
#pragma unroll
      for (int i = 0; i < kRows; ++i, address += width) {
        Element elements[kVectorSize];
#pragma unroll
        for (int k = 0; k < kVectorSize; ++k) elements[k] = Element(rows[i][k]);
        if (is_aligned) {
          if (i < row_count) *reinterpret_cast<VectorBits<Element>*>(address) = bit_cast<VectorBits<Element>>(elements);
        } else {
#pragma unroll
          for (int k = 0; k < kVectorSize; ++k)
            if (i < row_count && column + k < width) address[k] = elements[k];
        }
      }
    });
  }
};

// A fragment as loaded. The conversion is a separate step, so that a prefetch does not wait for its loads.
template <int kRows>
struct RawFragment {
  uint4 rows[kRows];

  PDAVI_DEVICE Fragment<kRows> convert(DType dtype) const {
    Fragment<kRows> fragment;
    dispatch_set_element_type(dtype, [&](auto zero) {
      struct Elements {
        decltype(zero) values[kVectorSize];
      };
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const Elements elements = bit_cast<Elements>(rows[i]);
#pragma unroll
        for (int k = 0; k < kVectorSize; ++k) fragment.rows[i][k] = float(elements.values[k]);
      }
    });
    return fragment;
  }
};

struct alignas(16) RowAddress {
  const void* data;
  Index column_stride;
};

// The rows of one entry of the batch. Their addresses are in shared memory, which frees registers for the main loops.
class SetRows {
 public:
  int count, width;
  DType dtype;

  // The rows of `x_batch` followed by those of `y_batch`. The whole block calls this.
  PDAVI_DEVICE SetRows(const Matrix& x_batch, const Matrix& y_batch, Index entry, RowAddress (&addresses)[kMaxSetRows])
      : count(int(x_batch.rows + y_batch.rows)),
        width(int(x_batch.columns)),
        dtype(x_batch.dtype),
        addresses_(addresses) {
    const Matrix x = x_batch.get_batch_entry(entry), y = y_batch.get_batch_entry(entry);
    is_aligned_ = is_vector_aligned(x) && is_vector_aligned(y);
    const int row = threadIdx.x;
    if (row < x.rows) addresses[row] = {x.address(row, 0), x.column_stride};
    else if (row < count) addresses[row] = {y.address(row - x.rows, 0), y.column_stride};
    __syncthreads();
  }

  PDAVI_DEVICE SetRows(const Matrix& batch, Index entry, RowAddress (&addresses)[kMaxSetRows])
      : SetRows(batch, batch.row_range(0, 0), entry, addresses) {}

  // Elements past the last row or column are 0.
  template <int kRows>
  PDAVI_DEVICE RawFragment<kRows> load_fragment(int chunk_begin,
                                                int first_row = Fragment<kRows>::get_first_row()) const {
    const int column = chunk_begin + get_grid_column() * kVectorSize;
    if (dtype == DType::float32) return load_words<std::uint32_t, kRows>(first_row, column);
    return load_words<std::uint16_t, kRows>(first_row, column);
  }

 private:
  template <class Word, int kRows>
  PDAVI_DEVICE RawFragment<kRows> load_words(int first_row, int column) const {
    RawFragment<kRows> fragment{};
    if (is_aligned_) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (first_row + i >= count || column >= width) continue;
        const Word* row = static_cast<const Word*>(addresses_[first_row + i].data);
        const auto bits = __ldg(reinterpret_cast<const VectorBits<Word>*>(row + column));
        memcpy(&fragment.rows[i], &bits, sizeof bits);
      }
      return fragment;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const RowAddress row = addresses_[formulas::clamp_max(first_row + i, count - 1)];
      Word words[kVectorSize] = {};
#pragma unroll
      for (int k = 0; k < kVectorSize; ++k)
        if (first_row + i < count && column + k < width)
          words[k] = __ldg(static_cast<const Word*>(row.data) + (column + k) * row.column_stride);
      memcpy(&fragment.rows[i], words, sizeof words);
    }
    return fragment;
  }

  const RowAddress* addresses_;
  bool is_aligned_;
};

}  // namespace pdavi::cuda
