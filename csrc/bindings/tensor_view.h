// Reads a torch tensor, or None, as a Matrix. It queries the Python object, so no torch version is linked.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <vector>

#include "views.h"

namespace pdavi::bindings {

namespace py = pybind11;

// Looked up once, at import, and never freed.
struct TorchHandles {
  py::handle shape, stride, dtype, data_ptr, resolve_neg;
  py::handle dtypes[5];  // in the order of DType
};
inline TorchHandles torch;

inline void import_torch() {
  const auto intern_name = [](const char* text) { return py::handle(PyUnicode_InternFromString(text)); };
  torch = {intern_name("shape"),    intern_name("stride"),      intern_name("dtype"),
           intern_name("data_ptr"), intern_name("resolve_neg"), {}};
  const py::module_ module = py::module_::import("torch");
  int index = 0;
  for (const char* dtype : {"float32", "float64", "bfloat16", "float16", "int64"})
    torch.dtypes[index++] = py::object(module.attr(dtype)).release();
}

inline py::object call_method(py::handle object, py::handle method) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// The batch, row and column entries of a shape or of strides, with `fallback` for those that the tensor lacks.
inline std::array<Index, 3> read_dimensions(const py::tuple& values, Index fallback) {
  const Index size = Index(values.size());
  if (size > 3) throw py::type_error("the native kernels take tensors of up to 3 dimensions");
  const auto read_item = [&](Index index) {
    return index < 0 ? fallback : PyLong_AsLongLong(PyTuple_GET_ITEM(values.ptr(), index));
  };
  return {read_item(size - 3), read_item(size - 2), read_item(size - 1)};
}

// For an output, whose strides are known. Each query of a tensor takes 0.1 µs, which matters in a small call.
inline Matrix make_contiguous_view(py::handle tensor) {
  const py::tuple shape = py::getattr(tensor, torch.shape);
  const auto [batch_size, rows, columns] = read_dimensions(shape, 1);
  const py::object dtype = py::getattr(tensor, torch.dtype);
  int index = 0;
  while (index < 5 && !dtype.is(torch.dtypes[index])) ++index;
  if (index == 5) throw py::type_error("the native kernels take float or int64 tensors");
  void* data = PyLong_AsVoidPtr(call_method(tensor, torch.data_ptr).ptr());
  if (!data && batch_size && rows && columns)
    throw py::value_error("the native kernels need a tensor that has storage");
  const Index row_stride = shape.size() >= 2 ? columns : 0, batch_stride = shape.size() == 3 ? rows * columns : 0;
  return {data, rows, columns, row_stride, shape.size() != 0, DType(index), true, batch_size, batch_stride};
}

// `copies` keeps alive the tensors that had to be copied.
inline Matrix make_view(py::handle tensor, std::vector<py::object>& copies) {
  if (tensor.is_none()) return {};
  Matrix view = make_contiguous_view(tensor);
  if (view.column_stride != 0) {
    const auto strides = read_dimensions(call_method(tensor, torch.stride), 0);
    view.batch_stride = strides[0], view.row_stride = strides[1], view.column_stride = strides[2];
  }
  // The imaginary part of a conjugate is negated by a flag, not in memory. Its strides are all even.
  if (view.column_stride % 2 == 0 && view.row_stride % 2 == 0) {
    const py::object resolved = call_method(tensor, torch.resolve_neg);
    if (!resolved.is(tensor)) return make_view(py::object(copies.emplace_back(resolved)), copies);
  }
  return view;
}

}  // namespace pdavi::bindings
