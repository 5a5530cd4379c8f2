// Passes a host array of any length to a kernel through launch arguments, because a graph cannot capture a copy from
// pageable host memory.
#pragma once

#include <vector>

#include "cuda/launch.h"

namespace pdavi::cuda {

// Copies `byte_count` bytes from the host to `destination`, in one launch for every 3 KB.
void upload_bytes(Index stream, const void* source, Index byte_count, void* destination);

// The first kCapacity items are part of the kernel's argument, which must be __grid_constant__. Any others are in
// device memory.
template <class Item, int kCapacity>
struct ArgumentArray {
  Index size;
  const Item* overflow_items;
  Item inline_items[kCapacity];

  // Returns the buffer of `overflow_items`, which must outlive the launches that use this array.
  [[nodiscard]] ScratchBuffer<Item> assign(Index stream, const std::vector<Item>& items) {
    size = Index(items.size());
    const Index inline_count = std::min<Index>(size, kCapacity);
    std::copy_n(items.begin(), inline_count, inline_items);
    const ScratchBuffer<Item> buffer(size - inline_count);
    upload_bytes(stream, items.data() + inline_count, (size - inline_count) * Index(sizeof(Item)), buffer.get());
    overflow_items = buffer.get();
    return buffer;
  }

  PDAVI_DEVICE Item operator[](Index index) const {
    if (index < kCapacity) return inline_items[index];
    return overflow_items[index - kCapacity];
  }
};

}  // namespace pdavi::cuda
