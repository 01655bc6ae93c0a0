// What a stream provides to its kernels: scratch space and the services of kernel_abi.h.
#pragma once

#include <array>

#include "mock_acl/execution/task.h"
#include "mock_acl/memory/address_space.h"

namespace aiv::mock {

// Used by one thread at a time. It caches the regions that kernels ask for, so that a service takes no lock.
class KernelHost : private KernelCall {
 public:
  // If `trusts_host_addresses`, user_memory skips the system calls that check them.
  void open(bool trusts_host_addresses, uint32_t cores);
  void close();

  Step start(Task& task) {
    if (!scratch || !task.placeholders.empty()) [[unlikely]]
      prepare(task);
    args = reinterpret_cast<const std::byte*>(task.args.data());
    args_bytes = task.args_bytes;
    num_blocks = task.num_blocks;
    vector_cores = core_count();
    fault_reason_.clear();
    shared_addresses_.clear();
    return call(task, Phase::Start);
  }

  Step call(const Task& task, Phase next) {
    if (generation_ != space_.generation()) [[unlikely]]
      clear_cache();
    phase = next;
    return task.kernel(this);
  }

  // Releases mappings that are no longer needed. No kernel may be running, since it could point into them.
  void release_stale() {
    if (held_generation_ != space_.generation()) [[unlikely]]
      release_all();
  }

  // The allocations whose heap offset the latest kernel has obtained, and so may have passed to peers.
  const std::vector<uint64_t>& shared_addresses() const { return shared_addresses_; }

  uint32_t core_count() const {
    return cores_ ? cores_ : hardware().vector_cores.load(std::memory_order_relaxed);
  }
  const std::string& fault_reason() const { return fault_reason_; }

 private:
  struct CachedRegion {
    uint64_t address = 0;
    uint64_t bytes = 0;
    std::byte* data = nullptr;  // Null in an unused entry.
    Peer* peer = nullptr;       // Null for this process's own memory.
    uint64_t heap_offset = kNotShared;

    bool holds(uint64_t start, uint64_t length) const { return fits(start - address, length, bytes) && data; }
    std::byte* at(uint64_t start) const { return data + (start - address); }
  };

  static const KernelServices kServices;
  static KernelHost& of(KernelCall* call) { return *static_cast<KernelHost*>(call); }

  void prepare(Task& task);
  void clear_cache();
  void release_all();

  const CachedRegion* find(uint64_t address, uint64_t bytes);
  const CachedRegion* search(uint64_t address, uint64_t bytes, uint8_t& hint) noexcept;
  std::byte* find_in_args(uint64_t address, uint64_t bytes) const;

  std::byte* device_memory(uint64_t address, uint64_t bytes);
  std::byte* user_memory(uint64_t address, uint64_t bytes, bool writable, uint64_t& heap_offset);
  std::byte* validate_user_memory(uint64_t address, uint64_t bytes, bool writable);
  std::byte* map_peer_memory(uint64_t peer, uint64_t heap_offset, uint64_t bytes);
  std::byte* map_outside_window(Peer* peer, uint64_t heap_offset, uint64_t bytes) noexcept;
  bool is_device_memory(uint64_t address, uint64_t bytes) const;
  void hold(std::shared_ptr<void> backing);
  bool read_peer(uint64_t peer, std::byte* to, uint64_t host_address, uint64_t bytes);

  const AddressSpace& space_ = address_space();
  const bool strict_ = hardware().strict;
  bool trusts_host_addresses_ = false;
  uint32_t cores_ = 0;  // If 0, the count that is emulated at the time applies.
  uint64_t generation_ = 0;
  uint64_t held_generation_ = 0;
  std::string fault_reason_;
  std::vector<std::shared_ptr<void>> held_;  // Keeps mapped all the memory that a kernel was given.
  std::vector<uint64_t> shared_addresses_;
  std::vector<std::pair<const Peer*, std::shared_ptr<Mapping>>>
      temporary_mappings_;  // Until the kernel ends.

  uint32_t cached_count_ = 0;
  std::array<uint8_t, 1024> hints_{};  // By a hash of the address: the entry that held it last time.
  std::array<CachedRegion, 256> cache_;
};

}  // namespace aiv::mock
