// The ways in which the statistic of a pair of rows is computed.
#pragma once

#include "cpu/half_precision.h"
#include "cpu/register_tile.h"

namespace pdavi::PDAVI_ISA {

// The first three give squared distances, fastest first. ‖a‖² + ‖b‖² - 2a·b cancels for rows far from the origin, so
// the first form that is accurate enough is used.
enum class ProductForm {
  bfloat16_pairs,  // unmodified bfloat16 rows, two columns to a lane: exact products at twice the rate of float
  centered,        // rows minus their mean
  direct,          // unmodified rows, subtracted before they are multiplied
  dot_product,     // unmodified rows, for a kernel of dot products
};

// The products' depth before the partial sums are stored. It also bounds their rounding error.
constexpr Index kMaxDepth = 256;

// Adds one column's term of a·b, or of ‖a - b‖² in the direct form.
template <ProductForm Form, class V>
PDAVI_INLINE V add_pair_term(V sum, V a, V b) {
#ifdef __AVX512F__
  if constexpr (Form == ProductForm::bfloat16_pairs) {  // assembly, since the build does not enable this extension
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#endif
  return Form == ProductForm::direct ? sum + (a - b) * (a - b) : sum + a * b;
}

template <class T>
constexpr bool kHasBFloat16Pairs = kVectorBytes == 64 && sizeof(T) == 4;

template <class T>
bool can_multiply_bfloat16_pairs([[maybe_unused]] const Matrix& x) {
#ifdef __AVX512F__
  // Intel's vdpbf16ps is slower than its float multiply-adds.
  return kHasBFloat16Pairs<T> && x.dtype == DType::bfloat16 && x.columns >= 32 &&
         __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Calls `body` with `form` as a constant.
template <class T, class Body>
PDAVI_INLINE void dispatch_product_form(ProductForm form, Body body) {
  if (form == ProductForm::centered) body(std::integral_constant<ProductForm, ProductForm::centered>{});
  else if (form == ProductForm::direct) body(std::integral_constant<ProductForm, ProductForm::direct>{});
  else if (form == ProductForm::dot_product) body(std::integral_constant<ProductForm, ProductForm::dot_product>{});
  else if constexpr (kHasBFloat16Pairs<T>) body(std::integral_constant<ProductForm, ProductForm::bfloat16_pairs>{});
}

// From floats that are exact in bfloat16, packs rows 2i and 2i + 1 into the low and high halves of row i.
// `destination` may be `source`.
template <class T>
void interleave_rows(const T* source, Index row_count, Index column_count, Index stride, T* destination) {
  for (Index row = 0; row < row_count; row += 2, source += 2 * stride, destination += stride) {
    for (Index k = 0; k < column_count; k += kLanes<T>) {
      const Words high = row + 1 < row_count ? Words(load(source + stride + k)) : Words{};
      store(destination + k, Vec<T>(Words(load(source + k)) >> 16 | high));
    }
  }
}

}  // namespace pdavi::PDAVI_ISA
