// The four element types, the accumulator type of each, and element access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <cstring>
#include <type_traits>

#include "cuda/launch.h"

namespace pdavi::cuda {

template <class Element>
using Accumulator = std::conditional_t<std::is_same_v<Element, double>, double, float>;

template <class T>
constexpr T kMaxFinite = T(sizeof(T) == 8 ? DBL_MAX : FLT_MAX);

// Calls `body` with a value of the element type of `matrix`.
template <class Body>
void dispatch_element_type(In matrix, Body body) {
  if (matrix.dtype == DType::float32) body(float{});
  else if (matrix.dtype == DType::float64) body(double{});
  else if (matrix.dtype == DType::bfloat16) body(__nv_bfloat16{});
  else body(__half{});
}

// Calls `body` with a value of the accumulator type of `matrix`.
template <class Body>
void dispatch_accumulator_type(In matrix, Body body) {
  if (matrix.dtype == DType::float64) body(double{});
  else body(float{});
}

template <class To, class From>
PDAVI_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) <= sizeof(From), "a smaller type takes the leading bytes");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class Element>
PDAVI_DEVICE Element& get_element(const Matrix& matrix, Index row, Index column) {
  return static_cast<Element*>(matrix.data)[row * matrix.row_stride + column * matrix.column_stride];
}

// Dispatches on the dtype at run time, for small inputs and outputs that do not justify a kernel instantiation each.
template <class T>
PDAVI_DEVICE T load_element(const Matrix& matrix, Index row, Index column) {
  if (matrix.dtype == DType::float32) return T(get_element<float>(matrix, row, column));
  if (matrix.dtype == DType::float64) return T(get_element<double>(matrix, row, column));
  if (matrix.dtype == DType::bfloat16) return T(float(get_element<__nv_bfloat16>(matrix, row, column)));
  return T(float(get_element<__half>(matrix, row, column)));
}

template <class T>
PDAVI_DEVICE void store_element(const Matrix& matrix, Index row, Index column, T value) {
  if (matrix.dtype == DType::float32) get_element<float>(matrix, row, column) = float(value);
  else if (matrix.dtype == DType::float64) get_element<double>(matrix, row, column) = double(value);
  else if (matrix.dtype == DType::bfloat16)
    get_element<__nv_bfloat16>(matrix, row, column) = __nv_bfloat16(float(value));
  else get_element<__half>(matrix, row, column) = __half(float(value));
}

// Returns 1 if `weights` is absent.
template <class T>
PDAVI_DEVICE T load_weight(const Matrix& weights, Index index) {
  return weights.present ? load_element<T>(weights, 0, index) : T(1);
}

template <class T>
PDAVI_DEVICE T load_setting(const Setting& setting, Index index) {
  return setting.tensor.present ? load_element<T>(setting.tensor, 0, index) : T(setting.number);
}

}  // namespace pdavi::cuda
