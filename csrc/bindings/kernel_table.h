// Exposes a Kernels table as a Python module's functions (context, call, outputs). They run without the GIL.
#pragma once

#include <pybind11/stl.h>

#include <string>

#include "bindings/tensor_view.h"
#include "kernels.h"

namespace pdavi::bindings {

struct Parameter {
  py::handle name;  // never freed
  bool is_output;
};

// Parses the text of a declaration, such as "In x, Out kernel".
inline std::vector<Parameter> parse_parameters(const char* declaration) {
  std::vector<Parameter> parameters;
  for (const py::handle parameter : py::str(declaration).attr("split")(",")) {
    const auto tokens = parameter.attr("split")().cast<std::vector<std::string>>();
    parameters.push_back({PyUnicode_InternFromString(tokens.back().c_str()), tokens.front() == "Out"});
  }
  return parameters;
}

// Fetches arguments by name from a call and its outputs, which are named tuples. A single output is not wrapped in a
// tuple.
struct Arguments {
  py::handle call, outputs;
  std::vector<py::object> copies = {};

  template <class T>
  void fetch(const Parameter& parameter, T& value) {
    if constexpr (kHasFields<T>) {
      static const std::vector<Parameter> fields = parse_parameters(T::kFields);
      fetch_each(fields, value.fields());
    } else if (!parameter.is_output) {
      convert(py::getattr(call, parameter.name), value);
    } else if constexpr (std::is_same_v<T, Matrix>) {
      value = make_contiguous_view(PyTuple_Check(outputs.ptr()) ? py::getattr(outputs, parameter.name)
                                                                : py::reinterpret_borrow<py::object>(outputs));
    }
  }

  template <class Tuple>
  void fetch_each(const std::vector<Parameter>& parameters, Tuple&& values) {
    auto parameter = parameters.begin();
    std::apply([&](auto&... value) { (fetch(*parameter++, value), ...); }, values);
  }

 private:
  template <class T>
  void convert(py::handle source, T& value) {
    value = source.cast<T>();
  }
  void convert(py::handle source, Reduction& value) { value = Reduction(source.cast<int>()); }
  void convert(py::handle source, KernelKinds& kinds) {
    for (const py::handle name : source) kinds.push_back(formulas::KernelFormulas::find_kind(name.cast<std::string>()));
  }
  void convert(py::handle source, Matrix& value) { value = make_view(source, copies); }
  void convert(py::handle source, Setting& value) {
    if (PyFloat_Check(source.ptr()) || PyLong_Check(source.ptr())) convert(source, value.number);
    else convert(source, value.tensor);
  }
  void convert(py::handle source, Settings& value) {
    if (PyList_Check(source.ptr()) || PyTuple_Check(source.ptr())) convert(source, value.numbers);
    else convert(source, value.tensor);
  }
};

// Is called with each call's context before the kernel.
using Prologue = void (*)(Index context);

template <class... Types>
void define_kernel(py::module_ module, const char* name, void (*kernel)(Index, Types...), const char* declaration,
                   Prologue prologue) {
  if (!kernel) return;
  module.attr("operations").attr("append")(name);
  module.def(name, [kernel, prologue, parameters = parse_parameters(declaration)](Index context, py::handle call,
                                                                                  py::handle outputs) {
    Arguments arguments{call, outputs};
    std::tuple<std::decay_t<Types>...> values;
    arguments.fetch_each(parameters, values);
    const py::gil_scoped_release released;
    if (prologue) prologue(context);
    std::apply([&](const auto&... value) { kernel(context, value...); }, values);
  });
}

// The module's `operations` lists those that the table has.
inline void define_kernels(py::module_ module, const Kernels& table, Prologue prologue = nullptr) {
  module.attr("operations") = py::list();
#define PDAVI_DEFINE(name, ...) define_kernel(module, #name, table.name, #__VA_ARGS__, prologue);
  PDAVI_OPERATIONS(PDAVI_DEFINE)
#undef PDAVI_DEFINE
}

}  // namespace pdavi::bindings
