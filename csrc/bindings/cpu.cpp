// pdavi_fast._cpu: a submodule of kernels for each instruction set that this CPU runs.
#include "bindings/kernel_table.h"
#include "cpu/team.h"

namespace pdavi {
namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
}  // namespace pdavi

PYBIND11_MODULE(_cpu, module) {
  pdavi::bindings::import_torch();
  pybind11::list instruction_sets;  // fastest first
  const auto add_instruction_set = [&](const char* name, const pdavi::Kernels& kernels) {
    pdavi::bindings::define_kernels(module.def_submodule(name), kernels,
                                    [](pdavi::Index threads) { pdavi::team_size = int(threads); });
    instruction_sets.append(name);
  };
  module.attr("amd") = false;
#ifdef PDAVI_X86
  module.attr("amd") = bool(__builtin_cpu_is("amd"));
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl"))
    add_instruction_set("avx512", pdavi::avx512::kernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    add_instruction_set("avx2", pdavi::avx2::kernels);
#endif
  add_instruction_set("baseline", pdavi::baseline::kernels);
  module.attr("instruction_sets") = instruction_sets;
  module.attr("threaded") = bool(PDAVI_THREADED);
}
