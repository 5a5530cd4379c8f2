// Moves rows between tensors of any dtype and strides and the contiguous float or double that the kernels work in.
#pragma once

#include "cpu/half_precision.h"

namespace pdavi::PDAVI_ISA {

template <class T>
constexpr DType kDType = sizeof(T) == 4 ? DType::float32 : DType::float64;

// Calls `body` with the address of an element, as a pointer to the type that it is stored in.
template <class Body>
PDAVI_INLINE auto visit_element(const Matrix& matrix, Index row, Index column, Body body) {
  const Index offset = row * matrix.row_stride + column * matrix.column_stride;
  if (matrix.dtype == DType::float32) return body(static_cast<float*>(matrix.data) + offset);
  if (matrix.dtype == DType::float64) return body(static_cast<double*>(matrix.data) + offset);
  if (matrix.dtype == DType::bfloat16) return body(static_cast<BFloat16*>(matrix.data) + offset);
  return body(static_cast<Float16*>(matrix.data) + offset);
}

// Calls `body` with a zero of the accumulator type for `matrix`.
template <class Body>
void dispatch_accumulator_type(const Matrix& matrix, Body body) {
  if (matrix.dtype == DType::float64) body(0.0);
  else body(0.0f);
}

template <class T, class Stored>
PDAVI_INLINE T load_scalar(const Stored* slice) {
  if constexpr (std::is_floating_point_v<Stored>) return T(*slice);
  else return Stored::widen(Words{slice->bits})[0];
}

template <class T>
PDAVI_INLINE T get_element(const Matrix& vector, Index index, T default_value = 1) {
  return vector.present
             ? visit_element(vector, 0, index, [](auto* slice) PDAVI_LAMBDA { return load_scalar<T>(slice); })
             : default_value;
}

template <class T>
PDAVI_INLINE T get_element(const Setting& setting, Index index = 0) {
  return get_element<T>(setting.tensor, index, T(setting.number));
}

// Converts `count` contiguous numbers.
template <class Source, class Destination>
PDAVI_INLINE void convert_values(const Source* source, Index count, Destination* destination) {
  if constexpr (std::is_same_v<Source, Destination>) {
    for_each_vector<Destination>(0, count,
                                 [&](auto slice) PDAVI_LAMBDA { slice.store(destination, slice.load(source)); });
  } else if constexpr (std::is_same_v<Destination, float> && sizeof(Source) == 2) {
    for_each_vector<float>(0, count, [&](auto slice) PDAVI_LAMBDA {
      slice.store(destination, load_halves(source + slice.offset, slice.count));
    });
  } else if constexpr (std::is_same_v<Source, float> && sizeof(Destination) == 2) {
    for_each_vector<float>(0, count, [&](auto slice) PDAVI_LAMBDA {
      store_halves(destination + slice.offset, slice.count, slice.load(source));
    });
  } else if constexpr (std::is_floating_point_v<Destination>) {
    for (Index i = 0; i < count; ++i) destination[i] = load_scalar<Destination>(source + i);
  } else {
    for (Index i = 0; i < count; ++i) store_halves(destination + i, 1, splat(float(source[i])));
  }
}

template <class T>
void copy_row(const Matrix& matrix, Index row, Index first, Index count, T* destination) {
  const Index stride = matrix.column_stride;
  if (count == 0) return;
  visit_element(matrix, row, first, [&](const auto* source) PDAVI_LAMBDA {
    if (stride == 1) convert_values(source, count, destination);
    else if (stride == 0) std::fill_n(destination, count, load_scalar<T>(source));
    else
      for (Index i = 0; i < count; ++i) destination[i] = load_scalar<T>(source + i * stride);
  });
}

// The tensor's own memory where it is already contiguous T, and otherwise `buffer`.
template <class T>
PDAVI_INLINE T* get_row_pointer(const Matrix& matrix, Index row, Index first, T* buffer) {
  if (matrix.dtype != kDType<T> || matrix.column_stride != 1) return buffer;
  return static_cast<T*>(matrix.data) + row * matrix.row_stride + first;
}

template <class T>
PDAVI_INLINE const T* read_row(const Matrix& matrix, Index row, Index first, Index count, T* buffer) {
  T* values = get_row_pointer(matrix, row, first, buffer);
  if (values == buffer) copy_row(matrix, row, first, count, buffer);
  return values;
}

template <class T>
void store_row(const Matrix& output, Index row, Index first, Index count, const T* source) {
  visit_element(output, row, first,
                [&](auto* destination) PDAVI_LAMBDA { convert_values(source, count, destination); });
}

inline void set_element(const Matrix& output, Index index, double value) {
  if (output.dtype == DType::float32) static_cast<float*>(output.data)[index] = float(value);
  else static_cast<double*>(output.data)[index] = value;
}

// Calls `fill_values` with `count` values of T to set, which are then stored in the contiguous `output`.
template <class T, class Fill>
PDAVI_INLINE void write_row(const Matrix& output, Index row, Index first, Index count, T* buffer, Fill fill_values) {
  T* values = get_row_pointer(output, row, first, buffer);
  fill_values(values);
  if (values == buffer) store_row(output, row, first, count, buffer);
}

}  // namespace pdavi::PDAVI_ISA
