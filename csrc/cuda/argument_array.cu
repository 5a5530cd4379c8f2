// The upload of the items that do not fit in an ArgumentArray.
#include <cstring>

#include "cuda/argument_array.h"

namespace pdavi::cuda {
namespace {

constexpr Index kPayloadBytes = 3072;  // a launch's arguments are limited to 4 KB

struct Payload {
  char bytes[kPayloadBytes];
};

PDAVI_KERNEL(2)
store_payload_kernel(const __grid_constant__ Payload payload, Index byte_count, char* destination) {
  for (Index index = threadIdx.x; index < byte_count; index += kBlockSize) destination[index] = payload.bytes[index];
}

}  // namespace

void upload_bytes(Index stream, const void* source, Index byte_count, void* destination) {
  for (Index offset = 0; offset < byte_count; offset += kPayloadBytes) {
    const Index payload_size = std::min(byte_count - offset, kPayloadBytes);
    Payload payload{};
    std::memcpy(payload.bytes, static_cast<const char*>(source) + offset, payload_size);
    launch_kernel(store_payload_kernel, 1, stream, payload, payload_size, static_cast<char*>(destination) + offset);
  }
}

}  // namespace pdavi::cuda
