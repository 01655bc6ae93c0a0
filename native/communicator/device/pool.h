// A caching allocator over the runtime's: new shared pages cost about ten times as much to fill as reused
// ones.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "launcher/acl.h"
#include "support/units.h"

namespace aiv {

class Pool {
 public:
  enum class Memory {
    Device,  // The host cannot address it.
    Pinned,  // Kernels cannot address it.
    Shared,  // Device memory that both can address.
  };

  struct Block {
    std::byte* data;
    uint64_t capacity;
    uint64_t bytes;  // Of the latest request.
    Pool* pool;
    uint32_t lease_count;
    uint64_t release_index;  // Orders the cached blocks for eviction.
    bool is_private;         // A fork has made it copy-on-write, so peers cannot map it.
  };
  struct Release {
    void operator()(Block* block) const noexcept { block->pool->release(*block); }
  };
  using Lease = std::unique_ptr<Block, Release>;

  // The pool must live as long as the process.
  Pool(const Acl& acl, aclrtContext context, Memory memory);

  // Throws an Error with code Oom if the runtime is out of memory.
  Lease allocate(uint64_t bytes);

  // Returns another lease on the leased block that contains `address`, or null.
  Lease share(const std::byte* address);

  // Frees the cached blocks, and returns their size in bytes.
  uint64_t trim() noexcept;

  bool has_private_blocks() const { return private_block_count_.load(std::memory_order_relaxed) != 0; }

  // If the range is a whole private block that no forked child still has, lets peers map it again. A write to
  // the range during this call may be lost.
  void restore_sharing(const std::byte* data, uint64_t bytes) noexcept;

 private:
  static void register_fork_handlers();
  void prepare_fork() noexcept;
  void finish_fork(bool in_child) noexcept;

  uint64_t round_capacity(uint64_t bytes) const;
  aclError allocate_from_runtime(void** data, uint64_t bytes) const;
  void free_block(const Block& block) noexcept;
  void release(Block& block) noexcept;
  void evict_down_to(uint64_t bytes) noexcept;

  const Acl& acl_;
  const aclrtContext context_;
  const Memory memory_;
  const uint64_t max_cached_bytes_;
  std::mutex mutex_;
  std::map<const std::byte*, Block> blocks_;
  std::map<uint64_t, std::vector<Block*>> cached_;  // By capacity, oldest first.
  uint64_t cached_bytes_ = 0;
  uint64_t release_count_ = 0;
  std::atomic<uint64_t> private_block_count_{0};
  bool inherited_ = false;  // This is a forked child's copy, whose blocks the child's runtime does not know.
};

}  // namespace aiv
