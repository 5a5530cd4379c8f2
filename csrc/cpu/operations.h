// This instruction set's entry points.
#pragma once

#include "kernels.h"

namespace pdavi::PDAVI_ISA {

PDAVI_OPERATIONS(PDAVI_DECLARATION)

}  // namespace pdavi::PDAVI_ISA
