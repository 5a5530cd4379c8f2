// The operations that the CUDA kernels export to the bindings, and the allocator that the bindings provide.
#pragma once

#include <memory>

#include "kernels.h"

namespace pdavi::cuda {

PDAVI_OPERATIONS(PDAVI_DECLARATION)

// Allocates from torch's caching allocator. That reuses memory in stream order, so the memory may be released as soon
// as the kernels that use it are launched, and it works during graph capture.
std::shared_ptr<void> allocate_device_memory(Index byte_count);

}  // namespace pdavi::cuda
