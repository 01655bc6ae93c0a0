#include "mock_acl/memory/copy_on_write.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "mock_acl/base/errors.h"
#include "mock_acl/memory/export_record.h"

namespace aiv::mock {
namespace {

// Each private range can add two mappings, and vm.max_map_count is usually 65530.
constexpr size_t kMaxUnmergedRanges = 4096;
constexpr uint32_t kMaxAllocationsPerRange = 256;
constexpr uint64_t kMaxMergedRangeBytes = 16 * MiB;

uint64_t round_up_to_pages(uint64_t bytes) { return round_up(bytes, system_page_bytes()); }

}  // namespace

struct CopyOnWrite::ForkFiles {
  std::optional<Mapping> lock_page;
  std::optional<FileDescriptor> copies;
  uint64_t copied_bytes = 0;
};

const CopyOnWrite::PrivateRange* CopyOnWrite::find_range(uint64_t offset) const {
  const auto after = ranges_.upper_bound(offset);
  if (after == ranges_.begin()) return nullptr;
  const PrivateRange& range = std::prev(after)->second;
  return offset - range.offset < range.bytes ? &range : nullptr;
}

bool CopyOnWrite::remap(uint64_t offset, uint64_t bytes, bool is_private) const {
  return heap_.find_segment(offset)->remap(heap_.file(), offset, bytes, is_private);
}

bool CopyOnWrite::is_inherited(const PrivateRange& range) const {
  const auto fork = live_forks_.lower_bound(range.first_fork);
  return fork != live_forks_.end() && fork->first <= range.last_fork;
}

bool CopyOnWrite::try_make_private(const Allocation& allocation) {
  const uint64_t bytes = round_up_to_pages(allocation.bytes);
  ranges_[allocation.offset] = {allocation.offset, bytes, fork_index_, fork_index_};
  if (remap(allocation.offset, bytes, true)) return true;
  ranges_.erase(allocation.offset);
  return false;
}

// Extends `range` over `next`, and over the free gap between them.
bool CopyOnWrite::try_merge(PrivateRange& range, const Allocation& next) {
  const uint64_t gap_offset = range.offset + range.bytes, gap_bytes = next.offset - gap_offset;
  const uint64_t added_bytes = gap_bytes + round_up_to_pages(next.bytes);
  if (range.allocation_count == kMaxAllocationsPerRange || range.bytes + added_bytes > kMaxMergedRangeBytes)
    return false;
  if (gap_bytes != 0 && !heap_.allocate_gap(gap_offset, gap_bytes)) return false;
  if (!remap(gap_offset, added_bytes, true)) {
    if (gap_bytes != 0) heap_.release(gap_offset, gap_bytes);
    return false;
  }
  range.bytes += added_bytes;
  ++range.allocation_count;
  range.is_merged = true;
  return true;
}

// The copy is a file, so it needs no address space, and omits the pages that were never touched.
std::optional<InheritedRange> CopyOnWrite::copy_for_child(const Allocation& allocation,
                                                          ForkFiles& files) const {
  if (!files.copies) files.copies.emplace([] { return memfd_create("pyhccl_aiv_fork", MFD_CLOEXEC); });
  const FileDescriptor& file = *files.copies;
  const InheritedRange range{get_data(allocation.offset), round_up_to_pages(allocation.bytes), &file,
                             files.copied_bytes};
  files.copied_bytes += range.bytes;
  bool succeeded = file && ftruncate(file.get(), static_cast<off_t>(files.copied_bytes)) == 0;
  heap_.for_each_committed(allocation.offset, range.bytes, [&](uint64_t offset, uint64_t bytes) {
    const uint64_t start = offset - allocation.offset;
    succeeded = succeeded && file.write(range.data + start, bytes, range.copy_offset + start);
  });
  return succeeded ? std::optional(range) : std::nullopt;
}

std::optional<InheritedRange> CopyOnWrite::lock_for_child(ForkFiles& files) try {
  std::optional<uint64_t>& stored_token = live_forks_[fork_index_];
  const std::string path = concat("/proc/self/fd/", heap_.file().get());
  const FileDescriptor description([&] { return open(path.c_str(), O_RDWR | O_CLOEXEC); });
  const uint64_t token = generate_random_word();
  if (!description || !lock_token(description, token)) return std::nullopt;
  const Mapping& page = files.lock_page.emplace(description, 0, system_page_bytes());
  mprotect(page.data(), page.bytes(), PROT_NONE);
  stored_token = token;
  return InheritedRange{page.data(), page.bytes()};
} catch (const AclFailure&) {
  return std::nullopt;
}

void CopyOnWrite::prepare_fork(std::span<const Allocation> allocations) {
  ++fork_index_;
  const auto files = std::make_shared<ForkFiles>();
  std::vector<InheritedRange> inherited;
  if (const auto page = lock_for_child(*files)) inherited.push_back(*page);

  const bool merges = ranges_.size() + allocations.size() > kMaxUnmergedRanges;
  PrivateRange* latest = nullptr;
  for (const Allocation& allocation : allocations) {
    if (const PrivateRange* range = find_range(allocation.offset)) {
      ranges_.at(range->offset).last_fork = fork_index_;
      continue;
    }
    if (!allocation.must_stay_shared) {
      if (merges && latest && try_merge(*latest, allocation)) continue;
      if (try_make_private(allocation)) {
        latest = &ranges_.at(allocation.offset);
        continue;
      }
    }
    if (const auto copy = copy_for_child(allocation, *files)) inherited.push_back(*copy);
  }
  for (const auto& [offset, range] : ranges_) {
    if (range.last_fork == fork_index_) inherited.push_back({get_data(offset), range.bytes});
  }
  inherit_in_next_fork(inherited, files);
}

bool CopyOnWrite::restore_sharing(uint64_t offset, uint64_t bytes) {
  const PrivateRange& range = *find_range(offset);
  if (range.is_merged || is_inherited(range)) return false;
  if (!heap_.file().write(get_data(offset), bytes, offset) || !remap(offset, range.bytes, false))
    return false;
  ranges_.erase(offset);
  return true;
}

bool CopyOnWrite::try_release(const PrivateRange& range) {
  if (range.allocation_count != 0 || is_inherited(range) || !remap(range.offset, range.bytes, false))
    return false;
  heap_.release(range.offset, range.bytes);
  return true;
}

void CopyOnWrite::release(uint64_t offset, uint64_t bytes) {
  madvise(get_data(offset), round_up_to_pages(bytes), MADV_DONTNEED);  // Drops the pages that were copied.
  const auto entry = ranges_.find(find_range(offset)->offset);
  --entry->second.allocation_count;
  if (try_release(entry->second)) ranges_.erase(entry);
}

void CopyOnWrite::reclaim() {
  const auto has_ended = [&](const auto& fork) {
    return fork.second && !is_token_locked(heap_.file(), *fork.second);
  };
  if (std::erase_if(live_forks_, has_ended) == 0) return;
  std::erase_if(ranges_, [&](const auto& entry) { return try_release(entry.second); });
}

}  // namespace aiv::mock
