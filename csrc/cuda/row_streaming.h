// Streams rows in aligned 16-byte packs, for any alignment of the row. A group of threads processes each row: at most a
// warp for a narrow row, and a block for a wide row.
#pragma once

#include "cuda/elements.h"

namespace pdavi::cuda {

template <class Element>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(Element);
  Element values[kSize];
};

// A thread issues this many loads before it uses the first, to hide the memory latency.
template <class Element>
constexpr int kPacksPerIteration = sizeof(Element) == 2 ? 2 : 4;

// The group size and the block count for a matrix.
template <class Element>
struct RowPlan {
  static constexpr Index kMaxWarpRowWidth = 2048;
  static constexpr Index kResidentThreads = 1 << 17;  // approximately, for these kernels on an H100
  static constexpr Index kMaxBlocks = 8192;           // several waves, but one block can add their partial sums
  int group_size = kBlockSize;
  Index block_count;

  explicit RowPlan(In matrix) {
    if (matrix.columns <= kMaxWarpRowWidth) {
      const Index thread_iterations =
          ceil_div(ceil_div(matrix.columns, Pack<Element>::kSize) + 1, kPacksPerIteration<Element>);
      for (group_size = 1; group_size < kWarpSize && group_size < thread_iterations;) group_size *= 2;
      // With many rows, smaller groups amortise the work at a row's ends. Eight lanes still fill a cache line.
      while (group_size > 8 && matrix.rows * group_size > kResidentThreads) group_size /= 2;
    }
    // One block runs up to two iterations, because a second launch to add the blocks' sums costs more.
    const Index iteration_count = ceil_div(matrix.rows, kBlockSize / group_size);
    block_count =
        iteration_count <= 2 && group_size < kBlockSize ? 1 : std::clamp<Index>(iteration_count, 1, kMaxBlocks);
  }
};

// Calls `body(row, exists)` for each of the group's rows. Groups past the last row repeat it, so that
// every thread reaches every shuffle and barrier.
template <class Body>
PDAVI_DEVICE void for_each_row(Index rows, int group_size, Body body) {
  const int rows_per_block = kBlockSize / group_size;
  for (Index first_row = Index(blockIdx.x) * rows_per_block; first_row < rows;
       first_row += Index(gridDim.x) * rows_per_block) {
    const Index row = first_row + threadIdx.x / group_size;
    body(row < rows ? row : rows - 1, row < rows);
  }
}

template <class Element>
struct RowStream {
  static constexpr int kSize = Pack<Element>::kSize;
  Element* data;
  Index columns, stride;

  PDAVI_DEVICE RowStream(const Matrix& matrix, Index row)
      : data(static_cast<Element*>(matrix.data) + row * matrix.row_stride),
        columns(matrix.columns),
        stride(matrix.column_stride) {}

  PDAVI_DEVICE Element& operator[](Index column) const { return data[column * stride]; }

  // Whether `for_each_pack` assigns `column` to this thread.
  PDAVI_DEVICE bool owns_column(Index column, int group_size) const {
    return ((column - get_first_column()) / kSize & (group_size - 1)) == get_index_in_group(group_size);
  }

  // The packs that a thread loads at once, `group_size` packs apart.
  struct PackSet {
    Index column;
    uint4 bits[kPacksPerIteration<Element>];
  };

  // Calls `body(pack, column)` for the thread's packs of the row, and returns the last PackSet. Elements outside the
  // row are `padding`.
  template <class Body>
  PDAVI_DEVICE PackSet for_each_pack(int group_size, Element padding, Body body) const {
    PackSet packs{get_first_column() + get_index_in_group(group_size) * kSize, {}};
    for (;; packs.column += get_iteration_width(group_size)) {
      load_packs(packs, group_size, padding);
      for_each_loaded_pack(packs, group_size, body);
      if (packs.column + get_iteration_width(group_size) >= columns) return packs;
    }
  }

  // Stores `function(value, column)` for the thread's packs. `function` also receives columns outside the row.
  template <class Function>
  PDAVI_DEVICE void transform(const RowStream& dense_result, int group_size, Function function) const {
    for_each_pack(group_size, Element(0.f),
                  [&](Pack<Element> pack, Index column) { dense_result.store_pack(pack, column, function); });
  }

  // `transform` after `for_each_pack`. `packs` is still in registers, and reverse order finds the rest in the cache.
  template <class Function>
  PDAVI_DEVICE void transform_again(const RowStream& dense_result, int group_size, PackSet packs,
                                    Function function) const {
    while (true) {
#ifdef __CUDA_ARCH__
      // Otherwise the compiler keeps the first pass's indices and masks live for this pass, which costs 50 registers.
      asm volatile("" : "+l"(packs.column), "+r"(group_size));
#endif
      for_each_loaded_pack(packs, group_size,
                           [&](Pack<Element> pack, Index column) { dense_result.store_pack(pack, column, function); });
      if ((packs.column -= get_iteration_width(group_size)) < get_first_column()) return;
      load_packs(packs, group_size, Element(0.f));
    }
  }

 private:
  static PDAVI_DEVICE int get_iteration_width(int group_size) {
    return kPacksPerIteration<Element> * group_size * kSize;
  }

  PDAVI_DEVICE void load_packs(PackSet& packs, int group_size, Element padding) const {
#pragma unroll
    for (int i = 0; i < kPacksPerIteration<Element>; ++i)
      if (const Index column = packs.column + i * group_size * kSize; column < columns)
        packs.bits[i] = load_pack(column, padding);
  }

  template <class Body>
  PDAVI_DEVICE void for_each_loaded_pack(const PackSet& packs, int group_size, Body body) const {
#pragma unroll
    for (int i = 0; i < kPacksPerIteration<Element>; ++i)
      if (const Index column = packs.column + i * group_size * kSize; column < columns)
        body(bit_cast<Pack<Element>>(packs.bits[i]), column);
  }

  template <class Function>
  PDAVI_DEVICE void store_pack(Pack<Element> pack, Index column, Function function) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) pack.values[i] = Element(function(pack.values[i], column + i));
    if (is_complete_pack(column)) *reinterpret_cast<uint4*>(data + column) = bit_cast<uint4>(pack);
    else for_each_in_bounds(column, [&](int i) { data[column + i] = pack.values[i]; });
  }

  PDAVI_DEVICE int get_first_column() const {
    return -int(reinterpret_cast<std::uintptr_t>(data) % 16 / sizeof(Element));
  }

  PDAVI_DEVICE bool is_complete_pack(Index column) const {
    return column >= 0 && column + kSize <= columns && reinterpret_cast<std::uintptr_t>(data + column) % 16 == 0;
  }

  template <class Body>
  PDAVI_DEVICE void for_each_in_bounds(Index column, Body body) const {
    const int begin = column < 0 ? -int(column) : 0, end = columns - column < kSize ? int(columns - column) : kSize;
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      if (i >= begin && i < end) body(i);
  }

  // A pack that crosses an end of the row, or has a stride other than 1, is loaded one element at a time.
  PDAVI_DEVICE uint4 load_pack(Index column, Element padding) const {
    if (stride == 1 && is_complete_pack(column)) return *reinterpret_cast<const uint4*>(data + column);
    Pack<Element> pack;
#pragma unroll
    for (int i = 0; i < kSize; ++i) pack.values[i] = padding;
    if (stride == 1) for_each_in_bounds(column, [&](int i) { pack.values[i] = data[column + i]; });
    else for_each_in_bounds(column, [&](int i) { pack.values[i] = (*this)[column + i]; });
    return bit_cast<uint4>(pack);
  }
};

}  // namespace pdavi::cuda
