// Another process whose device memory this one has imported.
#pragma once

#include <algorithm>
#include <bit>
#include <memory>
#include <mutex>
#include <vector>

#include "mock_acl/memory/export_record.h"
#include "mock_acl/memory/heap.h"

namespace aiv::mock {

inline uint64_t get_peer_mapping_budget() { return get_address_space_limit() / 4; }

// A long-lived mapping of a peer's heap. Together they stay within the budget.
class BudgetedMapping : public Mapping {
 public:
  // Null if it would exceed the budget, or cannot be mapped.
  static std::unique_ptr<BudgetedMapping> try_create(const FileDescriptor& file, uint64_t offset,
                                                     uint64_t bytes);
  ~BudgetedMapping();

 private:
  using Mapping::Mapping;
};

class Peer {
 public:
  explicit Peer(const ExportKey& key);

  // Rejects unless the process that made the key still holds that heap.
  static void require_alive(const ExportKey& key);

  const FileDescriptor& heap_file() const { return heap_file_; }
  uint64_t heap_bytes() const { return heap_bytes_; }

  // The size of the window that contains the offsets below `end`.
  static uint64_t get_window_bytes(uint64_t end) { return std::bit_ceil(std::max(end, 512 * MiB)); }

  // A range of its heap, if a window contains it. Windows stay mapped for as long as this object lives.
  std::byte* find_in_window(uint64_t offset, uint64_t bytes) const noexcept {
    const Mapping* window = widest_window_.load(std::memory_order_acquire);
    return window ? window->find(offset, bytes) : nullptr;
  }

  // Maps a window that contains the range, and returns the range. Null if the budget does not allow it.
  std::byte* add_window(uint64_t offset, uint64_t bytes);

  // Maps just the pages of a range, outside the budget.
  std::shared_ptr<Mapping> map_pages(uint64_t offset, uint64_t bytes) const;

  bool read_host_memory(std::byte* to, uint64_t address, uint64_t bytes) noexcept;

  void set_identity_address(uint64_t address) { identity_address_ = address; }

 private:
  std::atomic<const Mapping*> widest_window_{nullptr};
  const int32_t pid_;
  const uint64_t identity_;
  const FileDescriptor heap_file_;
  uint64_t heap_bytes_;
  std::atomic<uint64_t> identity_address_{0};
  std::atomic<bool> unreadable_{false};
  std::mutex mutex_;
  // Each starts at offset 0. Kernels may still point into the narrower ones.
  std::vector<std::unique_ptr<BudgetedMapping>> windows_;
};

// One export of a peer. It stays readable after its owner frees it or exits.
//
// An import that exceeds the budget is partial: its address is not a host address, and only the small parts
// that kernels request are mapped.
class Import {
 public:
  Import(std::shared_ptr<Peer> peer, const ExportKey& key);

  Peer& peer() const { return *lock_.peer; }
  const ExportRecord& record() const { return record_; }
  uint64_t address() const { return address_; }

  // Null in a partial import.
  std::byte* data() const { return mapping_ ? mapping_->find(record_.heap_offset, record_.bytes) : nullptr; }

  // A range of a partial import, mapped for as long as this object lives. Null if it is too large.
  std::byte* map_part(uint64_t offset, uint64_t bytes);

  // Rejects unless the export is still open, and open to this process on that device.
  void require_allowed(const Placement& importer) const;

 private:
  struct ExportLock {
    std::shared_ptr<Peer> peer;
    uint64_t token;
    ~ExportLock() { unlock_token(peer->heap_file(), token); }
  };

  ExportRecord read_record() const;

  const ExportLock lock_;
  const uint64_t record_offset_;
  ExportRecord record_;
  uint64_t address_;
  std::unique_ptr<BudgetedMapping> mapping_;
  std::mutex parts_mutex_;
  std::vector<std::shared_ptr<Mapping>> parts_;
};

}  // namespace aiv::mock
