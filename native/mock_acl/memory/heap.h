// This process's device memory: one sparse, unnamed file, mapped in segments.
#pragma once

#include <map>
#include <set>
#include <string>

#include "mock_acl/base/process.h"
#include "support/units.h"

namespace aiv::mock {

inline constexpr uint64_t kNormalPageBytes = 4 * KiB;
inline constexpr uint64_t kHugePageBytes = 2 * MiB;

// The name of a process's heap file, by which a peer recognizes it before opening it.
std::string format_heap_file_name(uint64_t process_identity);

// Ranges are identified by their offset in the file. The caller serializes all calls but zero().
//
// The first segment normally spans the whole capacity. Under RLIMIT_AS, segments are small and are unmapped
// when they become empty.
class Heap {
 public:
  Heap();

  // Returns the offset of whole pages that read as zero.
  uint64_t allocate(uint64_t bytes, uint64_t alignment);

  // Allocates the range if it is exactly one free gap.
  bool allocate_gap(uint64_t offset, uint64_t bytes);

  void release(uint64_t offset, uint64_t bytes);

  // From now until its release, only the committed pages of this allocation count against the capacity.
  void mark_sparse(uint64_t offset, uint64_t bytes);
  bool is_sparse(uint64_t offset) const { return sparse_.contains(offset); }

  // Zeroes a range, and returns its whole pages to the system. `data` is where it is mapped.
  void zero(uint64_t offset, uint64_t bytes, std::byte* data) const;

  // Calls `visit` with the offset and length of each run of committed pages in the range.
  void for_each_committed(uint64_t offset, uint64_t bytes,
                          const std::function<void(uint64_t, uint64_t)>& visit) const;

  // The segment that contains `offset`, or null.
  std::shared_ptr<Mapping> find_segment(uint64_t offset) const;
  bool contains(uint64_t device_address) const;
  size_t segment_count() const { return segments_.size(); }

  const FileDescriptor& file() const { return file_; }

 private:
  void require_capacity(uint64_t requested_bytes, uint64_t bytes) const;
  void add_segment(uint64_t minimum_bytes);
  void add_gap(uint64_t offset, uint64_t bytes);
  void remove_gap(uint64_t offset, uint64_t bytes);

  const uint64_t file_bytes_;
  const uint64_t capacity_;
  const FileDescriptor file_;
  std::map<uint64_t, std::shared_ptr<Mapping>> segments_;  // By offset. Never adjacent, so no gap spans two.
  uint64_t used_bytes_ = 0;
  uint64_t sparse_bytes_ = 0;  // Part of `used_bytes_`.
  std::map<uint64_t, uint64_t> sparse_;
  std::map<uint64_t, uint64_t> gaps_by_offset_;
  std::set<std::pair<uint64_t, uint64_t>> gaps_by_size_;
};

}  // namespace aiv::mock
