#include "cpu/operations.h"

namespace pdavi::PDAVI_ISA {

extern const Kernels kernels = {PDAVI_OPERATIONS(PDAVI_ENTRY)};

}  // namespace pdavi::PDAVI_ISA
