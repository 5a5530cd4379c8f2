// The register-tiled inner loop of every matrix product.
#pragma once

#include "cpu/simd.h"

namespace pdavi::PDAVI_ISA {

// 8 x 3 accumulators, 3 loaded vectors and a broadcast fit 32 registers; 4 x 3 fit 16.
constexpr int kProductVectors = 3;
template <class T>
constexpr int kProductRows = std::min(kRegisters / 4, kLanes<T>);

// The rows of a register tile that is `Vectors` wide. Hiding the multiply-add latency takes 8 accumulators.
template <class T, int Vectors>
constexpr int kRegisterTileRows = Vectors == 1 ? std::min(8, kLanes<T>) : kProductRows<T>;

struct MultiplyAdd {
  template <class V>
  PDAVI_INLINE V operator()(V sum, V a, V b, int, int) const {
    return sum + a * b;
  }
};

// For each k below `depth`, `update(sum, a, b, r, v)` advances accumulator (r, v) from the scalar
// a[r · ARowStride + k · AStep] and the vector at b[v · b_vector_stride + k · b_step]. Then `finish(r, v, sum)`
// receives each accumulator.
template <class T, int Vectors, Index ARowStride, Index AStep, int Rows = kRegisterTileRows<T, Vectors>, class Update,
          class Finish>
PDAVI_INLINE void multiply_register_tile(Index depth, const T* a, const T* b, Index b_vector_stride, Index b_step,
                                         Update update, Finish finish) {
  Vec<T> sums[Rows][Vectors] = {};
  for (Index k = 0; k < depth; ++k, a += AStep, b += b_step) {
    Vec<T> right[Vectors];
    PDAVI_UNROLL for (int v = 0; v < Vectors; ++v)
      right[v] = load(b + v * b_vector_stride);
    PDAVI_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec<T> left = splat(a[r * ARowStride]);
      PDAVI_UNROLL for (int v = 0; v < Vectors; ++v)
        sums[r][v] = update(sums[r][v], left, right[v], r, v);
    }
  }
  PDAVI_UNROLL for (int r = 0; r < Rows; ++r) {
    PDAVI_UNROLL for (int v = 0; v < Vectors; ++v)
      finish(r, v, sums[r][v]);
  }
}

// A panel layout is (rows / lanes, depth, lanes). Returns the address of column 0 of `row`.
template <class T>
PDAVI_INLINE T* get_panel_address(T* panels, Index depth, Index row) {
  const Index lane = row & (kLanes<T> - 1);
  return panels + (row - lane) * depth + lane;
}

// Calls `body` with the number of vectors that `column_count` columns fill, up to `MaxVectors`, as a constant.
template <class T, int MaxVectors = kProductVectors, class Body>
PDAVI_INLINE void dispatch_vector_count(Index column_count, Body body) {
  if constexpr (MaxVectors > 1)
    if (column_count <= (MaxVectors - 1) * kLanes<T>)
      return dispatch_vector_count<T, MaxVectors - 1>(column_count, body);
  body(std::integral_constant<int, MaxVectors>{});
}

}  // namespace pdavi::PDAVI_ISA
