#include "mock_acl/memory/address_space.h"

#include <algorithm>

#include "mock_acl/base/errors.h"

namespace aiv::mock {

uint64_t AddressSpace::allocate_device(uint64_t bytes, uint64_t page_bytes, int32_t device) {
  const std::lock_guard lock(mutex_);
  if (!heap_) copy_on_write_.emplace(heap_.emplace());
  reclaim();
  const uint64_t offset = heap_->allocate(bytes, page_bytes);
  const std::shared_ptr<Mapping> segment = heap_->find_segment(offset);
  const uint64_t segment_address = hardware().to_device_address(segment->data());
  heap_begin_ = std::min(heap_begin_.load(), segment_address);
  heap_end_ = std::max(heap_end_.load(), segment_address + segment->bytes());

  std::byte* const data = segment->find(offset, bytes);
  const uint64_t address = hardware().to_device_address(data);
  regions_[address] = {address, bytes, data, Region::Kind::Device, device, page_bytes, segment, offset, true};
  return address;
}

bool AddressSpace::free_device(uint64_t address) {
  const std::lock_guard lock(mutex_);
  const Region region = remove(address, Region::Kind::Device, "aclrtMalloc");
  const size_t segment_count = heap_->segment_count();
  ++generation_;
  for (auto exported = exports_.begin(); exported != exports_.end();) {
    exported = exported->second.allocation == address ? revoke_export(exported) : std::next(exported);
  }
  if (region.is_shared) {
    deferred_frees_[address] = {region.heap_offset, region.bytes};
  } else {
    copy_on_write_->release(region.heap_offset, region.bytes);
  }
  reclaim();
  return heap_->segment_count() < segment_count;
}

Region& AddressSpace::get_device_region(uint64_t address) {
  const auto found = regions_.find(address);
  if (found == regions_.end() || found->second.kind != Region::Kind::Device)
    throw_acl_error(kBadValue, as_pointer(address), " is not a live result of aclrtMalloc");
  return found->second;
}

void AddressSpace::prepare_fork(std::span<void* const> allocations,
                                const std::set<uint64_t>& addresses_in_use) {
  const std::lock_guard lock(mutex_);
  std::vector<Region*> regions;
  for (void* allocation : allocations)
    regions.push_back(&get_device_region(reinterpret_cast<uint64_t>(allocation)));
  if (regions.empty()) return;
  std::ranges::sort(regions, {}, &Region::heap_offset);

  std::vector<CopyOnWrite::Allocation> ranges;
  for (const Region* region : regions) {
    const bool was_exported = heap_->is_sparse(region->heap_offset);
    ranges.push_back(
        {region->heap_offset, region->bytes, was_exported || addresses_in_use.contains(region->address)});
  }
  const auto update_regions = [&] {
    for (Region* region : regions) region->is_shared = !copy_on_write_->is_private(region->heap_offset);
    ++generation_;
  };
  reclaim();
  try {
    copy_on_write_->prepare_fork(ranges);
  } catch (...) {
    update_regions();
    throw;
  }
  update_regions();
}

bool AddressSpace::restore_sharing(uint64_t address, uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  reclaim();
  if (address == 0) return true;
  Region& region = get_device_region(address);
  if (!region.is_shared &&
      copy_on_write_->restore_sharing(region.heap_offset, std::min(bytes, region.bytes))) {
    region.is_shared = true;
    ++generation_;
  }
  return region.is_shared;
}

bool AddressSpace::is_in_heap(uint64_t address) const {
  if (!may_be_in_heap(address)) return false;
  const std::lock_guard lock(mutex_);
  return heap_ && heap_->contains(address);
}

std::shared_ptr<Mapping> AddressSpace::find_heap_segment(uint64_t heap_offset) const {
  const std::lock_guard lock(mutex_);
  return heap_ ? heap_->find_segment(heap_offset) : nullptr;
}

void AddressSpace::reclaim() {
  if (copy_on_write_) copy_on_write_->reclaim();
  std::erase_if(revoked_tokens_,
                [&](const auto& entry) { return !is_token_locked(heap_->file(), entry.second); });
  std::erase_if(deferred_frees_, [&](const auto& entry) {
    if (revoked_tokens_.contains(entry.first)) return false;
    heap_->release(entry.second.heap_offset, entry.second.bytes);
    return true;
  });
}

uint64_t AddressSpace::allocate_host(uint64_t bytes, int32_t device) {
  constexpr uint64_t kAlignment = 64;
  const std::lock_guard lock(mutex_);
  void* data = nullptr;
  if (!fits(pinned_bytes_, bytes, host_limit_bytes_)) {
    throw_acl_error(ACL_ERROR_RT_MEMORY_ALLOCATION, "cannot allocate ", bytes,
                    " bytes: host memory is limited to ", host_limit_bytes_ / MiB,
                    " MiB on this machine, and ", pinned_bytes_ / MiB, " MiB are pinned");
  }
  if (posix_memalign(&data, kAlignment, bytes) != 0) {
    throw_acl_error(ACL_ERROR_RT_MEMORY_ALLOCATION, "the host is out of memory", describe_mapping_limit());
  }
  const auto address = reinterpret_cast<uint64_t>(data);
  regions_[address] = {address,
                       bytes,
                       static_cast<std::byte*>(data),
                       Region::Kind::PinnedHost,
                       device,
                       kNormalPageBytes,
                       std::shared_ptr<void>(data, free)};
  pinned_bytes_ += bytes;
  return address;
}

void AddressSpace::free_host(uint64_t address) {
  const std::lock_guard lock(mutex_);
  pinned_bytes_ -= remove(address, Region::Kind::PinnedHost, "aclrtMallocHost").bytes;
}

Region AddressSpace::remove(uint64_t address, Region::Kind kind, const char* allocator) {
  const auto found = regions_.find(address);
  if (found == regions_.end() || found->second.kind != kind) {
    throw_acl_error(kDriverRejection, as_pointer(address), " is not a live result of ", allocator);
  }
  return std::move(regions_.extract(found).mapped());
}

std::optional<Region> AddressSpace::find(uint64_t address, uint64_t bytes) const {
  const std::lock_guard lock(mutex_);
  return find_locked(address, bytes);
}

std::optional<Region> AddressSpace::find_locked(uint64_t address, uint64_t bytes) const {
  const auto after = regions_.upper_bound(address);
  if (after == regions_.begin()) return std::nullopt;
  const Region& region = std::prev(after)->second;
  if (!fits(address - region.address, std::min<uint64_t>(bytes, 1), region.bytes)) return std::nullopt;
  return region;
}

MemoryCounts AddressSpace::counts() const {
  const std::lock_guard lock(mutex_);
  MemoryCounts counts{0, 0, exports_.size(), imports_.size()};
  for (const auto& [address, region] : regions_) {
    counts.allocations += region.kind == Region::Kind::Device;
    counts.host_allocations += region.kind == Region::Kind::PinnedHost;
  }
  return counts;
}

}  // namespace aiv::mock
