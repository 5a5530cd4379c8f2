// Runs one baseline kernel on arguments read from stdin, and writes every tensor back to stdout. This lets the tests
// drive a build for another processor, under qemu, with no Python there.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <tuple>

#include "kernels.h"

namespace pdavi::baseline {
extern const Kernels kernels;
}
using namespace pdavi;

std::deque<std::vector<char>> tensors;

void read_bytes(void* destination, std::size_t count) {
  if (std::fread(destination, 1, count, stdin) != count) std::abort();
}

// Every number arrives as a double.
template <class T>
T read_value() {
  if constexpr (std::is_same_v<T, Matrix>) {
    if (!read_value<bool>()) return {};
    Matrix view;
    view.present = true;
    for (Index* field :
         {&view.batch_size, &view.rows, &view.columns, &view.batch_stride, &view.row_stride, &view.column_stride})
      *field = read_value<Index>();
    view.dtype = read_value<DType>();
    auto& bytes = tensors.emplace_back(view.batch_size * view.rows * view.columns * view.element_bytes());
    read_bytes(view.data = bytes.data(), bytes.size());
    return view;
  } else if constexpr (std::is_same_v<T, Setting>) {
    return {read_value<double>(), read_value<Matrix>()};
  } else if constexpr (std::is_same_v<T, Settings>) {
    return {read_value<std::vector<double>>(), read_value<Matrix>()};
  } else if constexpr (std::is_same_v<T, formulas::KernelKind>) {
    const auto name = read_value<std::vector<char>>();
    return formulas::KernelFormulas::find_kind({name.begin(), name.end()});
  } else if constexpr (kHasFields<T>) {
    T value;
    std::apply([](auto&... field) { ((field = read_value<std::decay_t<decltype(field)>>()), ...); }, value.fields());
    return value;
  } else if constexpr (std::is_class_v<T>) {
    T values(read_value<Index>());
    for (auto&& value : values) value = read_value<typename T::value_type>();
    return values;
  } else {
    double number;
    read_bytes(&number, sizeof number);
    return T(std::conditional_t<std::is_enum_v<T>, int, T>(number));
  }
}

template <class... Arguments>
void run_kernel(void (*kernel)(Arguments...)) {
  std::apply(kernel, std::tuple<std::decay_t<Arguments>...>{read_value<std::decay_t<Arguments>>()...});
  for (const auto& bytes : tensors) std::fwrite(bytes.data(), 1, bytes.size(), stdout);
}

int main(int, char** arguments) {
#define RUN_IF_REQUESTED(name, ...) \
  if (std::string(arguments[1]) == #name) run_kernel(baseline::kernels.name);
  PDAVI_OPERATIONS(RUN_IF_REQUESTED)
}
