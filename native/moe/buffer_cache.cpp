#include "moe/buffer_cache.h"

#include <sys/mman.h>

#include <bit>
#include <new>

#include "support/units.h"

namespace aiv::moe {
namespace {

// A training step of 60 layers releases its saved buffers up to about 1,000 allocations before it needs them.
constexpr uint64_t kMaxIdleAllocations = 2048;

// A block supports requests from its capacity divided by this.
constexpr uint64_t kMaxOversize = 2;

std::byte* map_pages(uint64_t bytes) {
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  madvise(data, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(data);
}

}  // namespace

BufferCache::Buffer::~Buffer() {
  if (const std::shared_ptr<BufferCache> owner = cache.lock()) {
    const std::lock_guard lock(owner->mutex_);
    owner->cached_.push_back({data, capacity, owner->allocation_count_});
  } else {
    munmap(data, capacity);
  }
}

std::shared_ptr<BufferCache> BufferCache::get_shared() {
  static std::mutex mutex;
  static std::weak_ptr<BufferCache> shared;
  const std::lock_guard lock(mutex);
  std::shared_ptr<BufferCache> cache = shared.lock();
  if (!cache) shared = cache = std::make_shared<BufferCache>();
  return cache;
}

std::unique_ptr<BufferCache::Buffer> BufferCache::allocate(uint64_t bytes) {
  {
    const std::lock_guard lock(mutex_);
    const auto evict = [&](std::vector<Block>::iterator block) {
      munmap(block->data, block->capacity);
      cached_.erase(block);
    };
    ++allocation_count_;
    while (!cached_.empty() && allocation_count_ - cached_.front().released_at > kMaxIdleAllocations)
      evict(cached_.begin());

    // The smallest block that fits; among equals the newest, which is the most likely to be in a CPU cache.
    auto best = cached_.end(), outgrown = cached_.end();
    for (auto block = cached_.begin(); block != cached_.end(); ++block) {
      if (block->capacity < bytes) {
        if (outgrown == cached_.end() || block->capacity > outgrown->capacity) outgrown = block;
      } else if (best == cached_.end() || block->capacity <= best->capacity) {
        best = block;
      }
    }
    if (best != cached_.end() && best->capacity <= kMaxOversize * bytes) {
      std::unique_ptr<Buffer> buffer(new Buffer{best->data, best->capacity, weak_from_this()});
      cached_.erase(best);
      return buffer;
    }
    // The new block can take the requests of one that is slightly smaller.
    if (outgrown != cached_.end() && kMaxOversize * outgrown->capacity > bytes) evict(outgrown);
  }

  const uint64_t capacity = round_up(bytes, std::bit_floor(std::max(bytes, kMinBytes)) / 8);
  std::byte* data = map_pages(capacity);
  if (!data && trim() != 0) data = map_pages(capacity);
  if (!data) throw std::bad_alloc();
  return std::unique_ptr<Buffer>(new Buffer{data, capacity, weak_from_this()});
}

uint64_t BufferCache::trim() {
  const std::lock_guard lock(mutex_);
  uint64_t bytes = 0;
  for (const Block& block : cached_) {
    munmap(block.data, block.capacity);
    bytes += block.capacity;
  }
  cached_.clear();
  return bytes;
}

}  // namespace aiv::moe
