#include "cpu/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

namespace pdavi {
namespace {

#ifdef PDAVI_SANITIZE
constexpr std::size_t kMaxCachedBytes = 0;  // so that every array has its exact size
#else
constexpr std::size_t kMaxCachedBytes = std::size_t(64) << 20;
#endif
constexpr std::size_t kHugePageBytes = std::size_t(2) << 20;

struct Block {
  std::unique_ptr<void, void (*)(void*)> memory{nullptr, std::free};
  std::size_t bytes = 0;
};

thread_local std::vector<Block> blocks;

void advise_range([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes >= 2 * kHugePageBytes && std::align(kHugePageBytes, kHugePageBytes, data, bytes))
    madvise(data, bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
#endif
}

}  // namespace

void* Scratch::allocate_bytes(std::size_t bytes) {
  if (block_count_ == blocks.size()) blocks.emplace_back();
  Block& block = blocks[block_count_++];
  if (block.bytes < bytes || !block.memory) {
    block = Block{};
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, bytes + !bytes) != 0) throw std::bad_alloc();
    advise_range(memory, bytes);
    block.memory.reset(memory);
    block.bytes = bytes;
  }
  return block.memory.get();
}

Scratch::~Scratch() {
  std::size_t cached_bytes = 0;
  for (Block& block : blocks) {
    if (cached_bytes + block.bytes >= kMaxCachedBytes) block = Block{};
    cached_bytes += block.bytes;
  }
}

void advise_huge_pages(const Matrix& output) {
  advise_range(output.data, std::size_t(output.batch_size * output.rows * output.columns * output.element_bytes()));
}

}  // namespace pdavi
