#include "communicator/device/pool.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <bit>
#include <utility>

#include "communicator/device/context.h"

namespace aiv {
namespace {

// Smaller messages are staged even from shared memory, so sharing such a block again gains nothing.
constexpr uint64_t kMinRestoredBytes = 8 * KiB;

// With more blocks, the runtime merges adjacent ones at a fork, and cached blocks must not separate them.
constexpr size_t kMaxBlocksWithCacheAtFork = 4096;

// Never destroyed, as a thread may fork while the process exits.
struct PoolRegistry {
  std::mutex mutex;
  std::vector<Pool*> pools;
};
PoolRegistry& registry = *new PoolRegistry;

// Cached blocks occupy address space that the rest of the program may need under `ulimit -v`.
uint64_t choose_cache_limit() {
  rlimit address_space{};
  getrlimit(RLIMIT_AS, &address_space);
  return std::min<uint64_t>(256 * MiB, address_space.rlim_cur / 16);
}

}  // namespace

Pool::Pool(const Acl& acl, aclrtContext context, Memory memory)
    : acl_(acl), context_(context), memory_(memory), max_cached_bytes_(choose_cache_limit()) {
  register_fork_handlers();
  const std::lock_guard lock(registry.mutex);
  registry.pools.push_back(this);
}

// Whole pages, in four sizes per power of two, so that results of similar size reuse the same blocks.
uint64_t Pool::round_capacity(uint64_t bytes) const {
  static const auto page = static_cast<uint64_t>(getpagesize());
  const uint64_t unit = bytes > max_cached_bytes_ ? page : std::max(std::bit_floor(bytes) / 4, page);
  return (std::max<uint64_t>(bytes, 1) + unit - 1) & ~(unit - 1);
}

aclError Pool::allocate_from_runtime(void** data, uint64_t bytes) const {
  return memory_ == Memory::Pinned ? acl_.aclrtMallocHost(data, bytes)
                                   : acl_.aclrtMalloc(data, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
}

Pool::Lease Pool::allocate(uint64_t bytes) {
  const uint64_t capacity = round_capacity(bytes);
  const std::lock_guard lock(mutex_);
  if (const auto unused = cached_.find(capacity); unused != cached_.end() && !unused->second.empty()) {
    Block* const block = unused->second.back();
    unused->second.pop_back();
    cached_bytes_ -= capacity;
    block->bytes = bytes;
    block->lease_count = 1;
    return Lease(block);
  }

  const ContextScope scope(acl_, context_);
  void* data = nullptr;
  aclError code = allocate_from_runtime(&data, capacity);
  if (code == ACL_ERROR_RT_MEMORY_ALLOCATION && cached_bytes_ != 0) {
    acl_.aclGetRecentErrMsg();
    evict_down_to(0);
    code = allocate_from_runtime(&data, capacity);
  }
  if (code != ACL_SUCCESS) {
    throw_runtime(code == ACL_ERROR_RT_MEMORY_ALLOCATION ? hccl::Result::Oom : hccl::Result::Runtime,
                  "cannot allocate ", bytes, " bytes: ",
                  acl_.describe_failure(code, memory_ == Memory::Pinned ? "aclrtMallocHost" : "aclrtMalloc"));
  }
  auto* const start = static_cast<std::byte*>(data);
  return Lease(&(blocks_[start] = {start, capacity, bytes, this, 1, 0, false}));
}

Pool::Lease Pool::share(const std::byte* address) {
  const std::lock_guard lock(mutex_);
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return nullptr;
  Block& block = std::prev(after)->second;
  if (block.lease_count == 0 || address >= block.data + block.capacity) return nullptr;
  ++block.lease_count;
  return Lease(&block);
}

void Pool::free_block(const Block& block) noexcept {
  std::byte* const data = block.data;
  if (block.is_private) --private_block_count_;
  blocks_.erase(data);
  (memory_ == Memory::Pinned ? acl_.aclrtFreeHost : acl_.aclrtFree)(data);
}

void Pool::release(Block& block) noexcept {
  const std::lock_guard lock(mutex_);
  if (--block.lease_count != 0) return;
  if (inherited_) {
    if (memory_ == Memory::Shared) madvise(block.data, block.capacity, MADV_DONTNEED);
    return;
  }
  if (block.is_private || block.capacity > max_cached_bytes_) return free_block(block);
  block.release_index = ++release_count_;
  cached_[block.capacity].push_back(&block);
  cached_bytes_ += block.capacity;
  evict_down_to(max_cached_bytes_);
}

uint64_t Pool::trim() noexcept {
  const std::lock_guard lock(mutex_);
  const uint64_t bytes = cached_bytes_;
  evict_down_to(0);
  if (memory_ == Memory::Shared) acl_.restore_sharing(nullptr, 0);
  return bytes;
}

void Pool::evict_down_to(uint64_t bytes) noexcept {
  while (cached_bytes_ > bytes) {
    std::vector<Block*>* oldest = nullptr;
    for (auto& [capacity, unused] : cached_) {
      if (!unused.empty() && (!oldest || unused.front()->release_index < oldest->front()->release_index))
        oldest = &unused;
    }
    cached_bytes_ -= oldest->front()->capacity;
    free_block(*oldest->front());
    oldest->erase(oldest->begin());
  }
}

void Pool::restore_sharing(const std::byte* data, uint64_t bytes) noexcept {
  if (bytes < kMinRestoredBytes) return;
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.find(data);
  if (inherited_ || found == blocks_.end()) return;
  Block& block = found->second;
  if (block.is_private && block.bytes == bytes && acl_.restore_sharing(block.data, bytes)) {
    block.is_private = false;
    --private_block_count_;
  }
}

// The handlers must enclose those of every runtime, and a runtime may be loaded after the first pool. So each
// pool registers them again, and only the outermost calls act.
void Pool::register_fork_handlers() {
  static thread_local unsigned depth = 0;
  static constexpr auto finish = [](bool in_child) {
    if (--depth != 0) return;
    for (Pool* pool : registry.pools) pool->finish_fork(in_child);
    registry.mutex.unlock();
  };
  pthread_atfork(
      [] {
        if (depth++ != 0) return;
        registry.mutex.lock();
        for (Pool* pool : registry.pools) pool->prepare_fork();
      },
      [] { finish(false); }, [] { finish(true); });
}

void Pool::prepare_fork() noexcept try {
  mutex_.lock();
  if (memory_ != Memory::Shared || inherited_) return;
  if (blocks_.size() > kMaxBlocksWithCacheAtFork) evict_down_to(0);
  std::vector<void*> leased;
  for (auto& [address, block] : blocks_) {
    if (block.lease_count == 0) continue;
    leased.push_back(block.data);
    if (!std::exchange(block.is_private, true)) ++private_block_count_;
  }
  acl_.prepare_fork(leased.data(), leased.size());
} catch (const std::bad_alloc&) {
  // A fork handler cannot fail the fork. The child faults if it reads these blocks, and the parent is
  // unaffected.
}

void Pool::finish_fork(bool in_child) noexcept {
  if (in_child) {
    inherited_ = true;
    cached_.clear();
    cached_bytes_ = 0;
  }
  mutex_.unlock();
}

}  // namespace aiv
