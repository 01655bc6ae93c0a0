// Private host memory for large row buffers, kept for reuse: faulting in new pages costs more than a
// dispatch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace aiv::moe {

// Cached memory follows recent use. A request that no cached block fits replaces one, and a block that stays
// idle is unmapped.
class BufferCache : public std::enable_shared_from_this<BufferCache> {
 public:
  // Smaller buffers are cheap to get from malloc.
  static constexpr uint64_t kMinBytes = 128 << 10;

  // Returns its memory to the cache when destroyed, or unmaps it if the cache is gone.
  struct Buffer {
    std::byte* data;
    uint64_t capacity;
    std::weak_ptr<BufferCache> cache;

    ~Buffer();
  };

  // The process's cache, which exists while a caller holds it.
  static std::shared_ptr<BufferCache> get_shared();

  ~BufferCache() { trim(); }

  // Throws std::bad_alloc if the memory is not available.
  std::unique_ptr<Buffer> allocate(uint64_t bytes);

  // Unmaps the cached blocks, and returns their size in bytes.
  uint64_t trim();

 private:
  struct Block {
    std::byte* data;
    uint64_t capacity;
    uint64_t released_at;  // A value of `allocation_count_`.
  };

  std::mutex mutex_;
  std::vector<Block> cached_;  // Oldest first.
  uint64_t allocation_count_ = 0;
};

}  // namespace aiv::moe
