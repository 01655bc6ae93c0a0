#include "mock_acl/memory/heap.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "mock_acl/base/errors.h"
#include "mock_acl/base/hardware.h"

namespace aiv::mock {
namespace {

uint64_t choose_file_bytes() {
  constexpr uint64_t kMaxFileBytes = uint64_t{1} << 45;
  rlimit file_size{};
  getrlimit(RLIMIT_FSIZE, &file_size);
  return round_down(std::min<uint64_t>(file_size.rlim_cur, kMaxFileBytes), kHugePageBytes);
}

}  // namespace

std::string format_heap_file_name(uint64_t process_identity) {
  return concat("pyhccl_aiv-", std::hex, process_identity);
}

Heap::Heap()
    : file_bytes_(choose_file_bytes()),
      capacity_(std::min(round_down(read_memory_limit_bytes(), kHugePageBytes), file_bytes_)),
      file_([] {
        return memfd_create(format_heap_file_name(process_identity()).c_str(),
                            MFD_CLOEXEC | MFD_ALLOW_SEALING);
      }) {
  // The file cannot shrink, so no mapping of it, here or in a peer, raises SIGBUS by extending past its end.
  if (!file_ || fchmod(file_.get(), S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(file_.get(), static_cast<off_t>(file_bytes_)) != 0 ||
      fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw_acl_error(ACL_ERROR_RT_MEMORY_ALLOCATION,
                    "cannot create device memory: ", format_system_error(errno));
  }
}

void Heap::require_capacity(uint64_t requested_bytes, uint64_t bytes) const {
  if (fits(used_bytes_, bytes, capacity_)) return;
  // The committed size of the whole file bounds that of the sparse ranges, and is quicker to get.
  uint64_t charged_bytes = used_bytes_ - sparse_bytes_;
  struct stat status{};
  if (fstat(file_.get(), &status) == 0 &&
      fits(charged_bytes + status.st_blocks * S_BLKSIZE, bytes, capacity_))
    return;
  for (const auto& [offset, length] : sparse_)
    for_each_committed(offset, length, [&](uint64_t, uint64_t committed) { charged_bytes += committed; });
  if (fits(charged_bytes, bytes, capacity_)) return;
  throw_acl_error(ACL_ERROR_RT_MEMORY_ALLOCATION, "cannot allocate ", requested_bytes,
                  " bytes: device memory is limited to ", capacity_ / MiB, " MiB on this machine, and ",
                  charged_bytes / MiB, " MiB are in use");
}

void Heap::add_segment(uint64_t minimum_bytes) {
  constexpr uint64_t kSegmentsPerLimit = 64;
  minimum_bytes = round_up(minimum_bytes, kHugePageBytes);
  uint64_t offset = 0, end = file_bytes_;
  for (const auto& [start, segment] : segments_) {
    if (offset + minimum_bytes + kHugePageBytes <= start) {
      end = start - kHugePageBytes;
      break;
    }
    offset = start + segment->bytes() + kHugePageBytes;
  }
  if (!fits(offset, minimum_bytes, end)) {
    throw_acl_error(ACL_ERROR_RT_MEMORY_ALLOCATION, "cannot map ", minimum_bytes / MiB,
                    " MiB more: the file of device memory is limited to ", file_bytes_ / MiB,
                    " MiB; check ulimit -f");
  }

  const uint64_t limit = get_address_space_limit();
  const uint64_t preferred_bytes = limit == UINT64_MAX
                                       ? std::max(capacity_, offset)
                                       : round_down(limit / kSegmentsPerLimit, kHugePageBytes);
  std::shared_ptr<Mapping> segment;
  try {
    segment =
        std::make_shared<Mapping>(file_, offset, std::clamp(preferred_bytes, minimum_bytes, end - offset));
  } catch (const AclFailure&) {
    segment = std::make_shared<Mapping>(file_, offset, minimum_bytes);
  }
  segments_.emplace(offset, segment);
  add_gap(offset, segment->bytes());
}

std::shared_ptr<Mapping> Heap::find_segment(uint64_t offset) const {
  const auto after = segments_.upper_bound(offset);
  if (after == segments_.begin()) return nullptr;
  const std::shared_ptr<Mapping>& segment = std::prev(after)->second;
  return segment->find(offset, 1) ? segment : nullptr;
}

bool Heap::contains(uint64_t device_address) const {
  return std::ranges::any_of(segments_, [&](const auto& entry) {
    return device_address - hardware().to_device_address(entry.second->data()) < entry.second->bytes();
  });
}

uint64_t Heap::allocate(uint64_t bytes, uint64_t alignment) {
  const uint64_t page = system_page_bytes();
  const uint64_t size = round_up(std::min(bytes, capacity_ + 1), page);
  require_capacity(bytes, size);
  alignment = std::max(alignment, page);
  const uint64_t padded_size = size + alignment - page;
  if (gaps_by_size_.empty() || gaps_by_size_.rbegin()->first < padded_size) add_segment(padded_size);

  const auto [gap_bytes, gap_offset] = *gaps_by_size_.lower_bound({padded_size, 0});
  const auto gap_address = reinterpret_cast<uint64_t>(find_segment(gap_offset)->find(gap_offset, 1));
  const uint64_t offset = gap_offset + (round_up(gap_address, alignment) - gap_address);
  remove_gap(gap_offset, gap_bytes);
  add_gap(gap_offset, offset - gap_offset);
  add_gap(offset + size, gap_offset + gap_bytes - offset - size);
  used_bytes_ += size;
  return offset;
}

bool Heap::allocate_gap(uint64_t offset, uint64_t bytes) {
  if (!gaps_by_size_.contains({bytes, offset})) return false;
  remove_gap(offset, bytes);
  used_bytes_ += bytes;
  return true;
}

void Heap::mark_sparse(uint64_t offset, uint64_t bytes) {
  bytes = round_up(bytes, system_page_bytes());
  if (sparse_.emplace(offset, bytes).second) sparse_bytes_ += bytes;
}

void Heap::release(uint64_t offset, uint64_t bytes) {
  bytes = round_up(bytes, system_page_bytes());
  const std::shared_ptr<Mapping> segment = find_segment(offset);
  zero(offset, bytes, segment->find(offset, bytes));
  used_bytes_ -= bytes;
  if (sparse_.erase(offset)) sparse_bytes_ -= bytes;
  if (const auto after = gaps_by_offset_.find(offset + bytes); after != gaps_by_offset_.end()) {
    bytes += after->second;
    remove_gap(after->first, after->second);
  }
  if (auto before = gaps_by_offset_.lower_bound(offset); before != gaps_by_offset_.begin()) {
    if (const auto [gap_offset, gap_bytes] = *--before; gap_offset + gap_bytes == offset) {
      remove_gap(gap_offset, gap_bytes);
      offset = gap_offset;
      bytes += gap_bytes;
    }
  }
  if (bytes == segment->bytes() && get_address_space_limit() != UINT64_MAX) {
    segments_.erase(offset);
  } else {
    add_gap(offset, bytes);
  }
}

void Heap::zero(uint64_t offset, uint64_t bytes, std::byte* data) const {
  if (bytes < system_page_bytes() || fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                               static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0) {
    std::memset(data, 0, bytes);
  }
}

void Heap::for_each_committed(uint64_t offset, uint64_t bytes,
                              const std::function<void(uint64_t, uint64_t)>& visit) const {
  const auto end = static_cast<off_t>(offset + bytes);
  for (auto start = static_cast<off_t>(offset); start < end;) {
    const off_t data = lseek(file_.get(), start, SEEK_DATA);
    if (data >= end || (data < 0 && errno == ENXIO)) return;
    const off_t hole = data < 0 ? -1 : lseek(file_.get(), data, SEEK_HOLE);
    if (hole < 0) return visit(start, end - start);  // The system cannot tell, so any page may be committed.
    start = std::min(hole, end);
    visit(data, start - data);
  }
}

void Heap::add_gap(uint64_t offset, uint64_t bytes) {
  if (bytes == 0) return;
  gaps_by_offset_.emplace(offset, bytes);
  gaps_by_size_.emplace(bytes, offset);
}

void Heap::remove_gap(uint64_t offset, uint64_t bytes) {
  gaps_by_offset_.erase(offset);
  gaps_by_size_.erase({bytes, offset});
}

}  // namespace aiv::mock
