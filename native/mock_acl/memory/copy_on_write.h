// Gives ranges of the heap the fork semantics of ordinary memory, without copying them.
//
// Before a fork, the parent replaces its shared mapping of such a range with a private mapping of the same
// file pages, which the child inherits. From then on nobody writes those file pages, and the system copies a
// page when either process writes it. Peers must not map a private range, since the file lacks its writes.
//
// The file pages must stay unchanged while a descendant maps them. So each fork takes a file lock through a
// description of its own, which only one mapped page keeps open. The lock lasts until every descendant has
// exited or called exec, whichever descriptors they close.
#pragma once

#include <optional>
#include <vector>

#include "mock_acl/memory/heap.h"

namespace aiv::mock {

// The caller serializes all calls, together with those of the heap.
class CopyOnWrite {
 public:
  struct Allocation {
    uint64_t offset;
    uint64_t bytes;
    bool must_stay_shared;  // A peer may be accessing it, so the child gets a copy.
  };

  explicit CopyOnWrite(Heap& heap) : heap_(heap) {}

  // Makes the child of the next fork inherit the allocations, which are sorted by offset.
  void prepare_fork(std::span<const Allocation> allocations);

  bool is_private(uint64_t offset) const { return find_range(offset) != nullptr; }

  // Shares a private allocation again, keeping its first `bytes`. Fails while a descendant maps it.
  bool restore_sharing(uint64_t offset, uint64_t bytes);

  // Frees a private allocation. The heap gets its pages once no descendant maps them.
  void release(uint64_t offset, uint64_t bytes);

  // Returns the freed ranges of descendants that have exited to the heap.
  void reclaim();

 private:
  // One allocation, or several adjacent ones if there are too many for a mapping each.
  struct PrivateRange {
    uint64_t offset;
    uint64_t bytes;
    uint64_t first_fork, last_fork;  // The indices of the forks that inherited it.
    uint32_t allocation_count = 1;
    bool is_merged = false;
  };
  struct ForkFiles;

  const PrivateRange* find_range(uint64_t offset) const;
  std::byte* get_data(uint64_t offset) const { return heap_.find_segment(offset)->find(offset, 1); }
  bool remap(uint64_t offset, uint64_t bytes, bool is_private) const;
  bool is_inherited(const PrivateRange& range) const;
  bool try_release(const PrivateRange& range);
  bool try_merge(PrivateRange& range, const Allocation& next);
  bool try_make_private(const Allocation& allocation);
  std::optional<InheritedRange> copy_for_child(const Allocation& allocation, ForkFiles& files) const;
  std::optional<InheritedRange> lock_for_child(ForkFiles& files);

  Heap& heap_;
  uint64_t fork_index_ = 0;
  std::map<uint64_t, PrivateRange> ranges_;  // By offset.

  // The lock's token by fork index. None if locking failed: such a fork counts as live forever.
  std::map<uint64_t, std::optional<uint64_t>> live_forks_;
};

}  // namespace aiv::mock
