// Every range of addresses that the mock has allocated: device memory, imports and pinned host memory.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "mock_acl/memory/copy_on_write.h"
#include "mock_acl/memory/peer.h"

namespace aiv::mock {

struct Region {
  enum class Kind { Device, Imported, PinnedHost };

  uint64_t address;
  uint64_t bytes;
  std::byte* data;  // Where the bytes are mapped; in strict mode not at `address`. Null in a partial import.
  Kind kind;
  int32_t device;
  uint64_t page_bytes;
  std::shared_ptr<void> backing;  // Keeps `data` mapped.
  uint64_t heap_offset = 0;       // Kind::Device only.
  bool is_shared = false;  // In this process's heap, and peers that map `heap_offset` see the same bytes.

  Import& import() const { return *static_cast<Import*>(backing.get()); }
};

struct MemoryCounts {
  uint64_t allocations, host_allocations, exports, imports;
};

class AddressSpace {
 public:
  uint64_t allocate_device(uint64_t bytes, uint64_t page_bytes, int32_t device);

  // Returns whether the heap has dropped a segment, which streams may still hold.
  bool free_device(uint64_t address);

  uint64_t allocate_host(uint64_t bytes, int32_t device);
  void free_host(uint64_t address);

  // The region that holds `address`, or that ends at it if `bytes` is 0. It may be shorter than `bytes`.
  std::optional<Region> find(uint64_t address, uint64_t bytes = 1) const;

  // Takes no lock. While the heap has only ever had one segment, it equals is_in_heap().
  bool may_be_in_heap(uint64_t address) const {
    return address >= heap_begin_.load(std::memory_order_relaxed) &&
           address < heap_end_.load(std::memory_order_relaxed);
  }

  // Whether the address is in the heap's segments, allocated or not.
  bool is_in_heap(uint64_t address) const;
  std::shared_ptr<Mapping> find_heap_segment(uint64_t heap_offset) const;

  // Zeroes part of a shared region, and returns its whole pages to the system.
  void zero(const Region& region, std::byte* data, uint64_t bytes) const {
    heap_->zero(region.heap_offset + (data - region.data), bytes, data);
  }

  // Changes whenever a device region is removed or stops or resumes being shared, to invalidate caches of
  // find().
  uint64_t generation() const { return generation_.load(std::memory_order_acquire); }

  // See aclmockPrepareFork. Peers are accessing the allocations at `addresses_in_use`. No kernel may be
  // running.
  void prepare_fork(std::span<void* const> allocations, const std::set<uint64_t>& addresses_in_use);
  bool restore_sharing(uint64_t address, uint64_t bytes);

  MemoryCounts counts() const;

  // Sharing between processes, in sharing.cpp.
  std::string export_range(uint64_t address, uint64_t bytes, bool open_to_all, const Placement& placement);
  void allow_importers(const std::string& key, std::span<const int32_t> pids, uint32_t superpod_device_id);
  uint64_t import(const std::string& key, int32_t device, const Placement& placement, bool enable_access);
  void close(const std::string& key);

  // Whether peers can be expected to have the address space for a shared region. If not, kernels stage it.
  bool can_peers_map(const Region& region) const;

 private:
  struct Export {
    uint64_t allocation;  // Its address.
    uint64_t record_offset;
    ExportRecord record;
  };

  struct OpenImport {
    uint64_t address;
    uint64_t count;
  };

  // Freed, but not yet reusable, because a peer still has it imported.
  struct DeferredFree {
    uint64_t heap_offset;
    uint64_t bytes;
  };

  using Exports = std::map<std::string, Export>;

  Region& get_device_region(uint64_t address);
  std::optional<Region> find_locked(uint64_t address, uint64_t bytes) const;
  Region remove(uint64_t address, Region::Kind kind, const char* allocator);
  Exports::iterator revoke_export(Exports::iterator exported);
  void reclaim();
  std::shared_ptr<Import> open_import(const ExportKey& key);

  std::atomic<uint64_t> generation_{0};
  std::atomic<uint64_t> heap_begin_{UINT64_MAX}, heap_end_{0};  // Bounds every segment so far.
  const uint64_t host_limit_bytes_ = read_memory_limit_bytes();

  mutable std::mutex mutex_;
  std::optional<Heap> heap_;  // Both are created by the first device allocation.
  std::optional<CopyOnWrite> copy_on_write_;
  std::map<uint64_t, Region> regions_;
  uint64_t pinned_bytes_ = 0;
  Exports exports_;
  std::multimap<uint64_t, uint64_t> revoked_tokens_;  // By allocation: closed here, still open in a peer.
  std::map<uint64_t, DeferredFree> deferred_frees_;   // By allocation.
  std::map<std::string, OpenImport> imports_;
  std::map<uint64_t, std::weak_ptr<Peer>> peers_;        // By process identity.
  std::map<std::string, std::weak_ptr<Import>> mapped_;  // By key; a running kernel may keep a closed one.
};

inline AddressSpace& address_space() { return per_process<AddressSpace>(); }

}  // namespace aiv::mock
