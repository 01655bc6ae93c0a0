#include "mock_acl/execution/kernel_host.h"

#include <algorithm>
#include <cstring>
#include <ranges>

namespace aiv::mock {
namespace {
constexpr std::align_val_t kScratchAlignment{64};
}

const KernelServices KernelHost::kServices = {
    .device_memory = [](KernelCall* call, uint64_t address,
                        uint64_t bytes) { return of(call).device_memory(address, bytes); },
    .user_memory =
        [](KernelCall* call, uint64_t address, uint64_t bytes, bool writable, uint64_t* heap_offset) {
          uint64_t ignored;
          return of(call).user_memory(address, bytes, writable, heap_offset ? *heap_offset : ignored);
        },
    .reach = [](KernelCall* call, uint64_t peer, uint64_t heap_offset,
                uint64_t bytes) { return of(call).map_peer_memory(peer, heap_offset, bytes); },
    .read_peer = [](KernelCall* call, uint64_t peer, std::byte* to, uint64_t host_address,
                    uint64_t bytes) { return of(call).read_peer(peer, to, host_address, bytes); },
    .fault = [](KernelCall* call, const char* reason) { of(call).fault_reason_ = reason ? reason : ""; },
    .is_device_memory = [](KernelCall* call, uint64_t address,
                           uint64_t bytes) { return of(call).is_device_memory(address, bytes); },
};

void KernelHost::open(bool trusts_host_addresses, uint32_t cores) {
  services = &kServices;
  scratch = nullptr;
  trusts_host_addresses_ = trusts_host_addresses;
  cores_ = cores;
}

void KernelHost::close() {
  release_all();
  operator delete(std::exchange(scratch, nullptr), kScratchAlignment);
}

void KernelHost::prepare(Task& task) {
  if (!scratch) scratch = static_cast<std::byte*>(operator new(kScratchBytes, kScratchAlignment));
  auto* const bytes = reinterpret_cast<std::byte*>(task.args.data());
  for (const auto [address_offset, data_offset] : task.placeholders) {
    const std::byte* data = bytes + data_offset;
    std::memcpy(bytes + address_offset, &data, sizeof data);
  }
}

void KernelHost::clear_cache() {
  generation_ = space_.generation();
  std::fill_n(cache_.begin(), std::exchange(cached_count_, 0), CachedRegion{});
}

void KernelHost::release_all() {
  clear_cache();
  held_generation_ = generation_;
  held_.clear();
  temporary_mappings_.clear();
}

void KernelHost::hold(std::shared_ptr<void> backing) {
  if (std::ranges::find(held_, backing) == held_.end()) held_.push_back(std::move(backing));
}

[[gnu::always_inline]] inline const KernelHost::CachedRegion* KernelHost::find(uint64_t address,
                                                                               uint64_t bytes) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  uint8_t& hint = hints_[(address / kNormalPageBytes * kGoldenRatio >> 54) % hints_.size()];
  const CachedRegion& cached = cache_[hint];
  return cached.holds(address, bytes) ? &cached : search(address, bytes, hint);
}

[[gnu::noinline]] const KernelHost::CachedRegion* KernelHost::search(uint64_t address, uint64_t bytes,
                                                                     uint8_t& hint) noexcept try {
  uint32_t index = 0;
  while (index < cached_count_ && !cache_[index].holds(address, bytes)) ++index;
  if (index == cached_count_) {
    const std::optional<Region> region = space_.find(address, bytes);
    if (!region || region->kind == Region::Kind::PinnedHost) return nullptr;
    if (!fits(address - region->address, bytes, region->bytes)) return nullptr;
    CachedRegion found{region->address, region->bytes, region->data};
    if (region->is_shared && space_.can_peers_map(*region)) found.heap_offset = region->heap_offset;
    if (region->kind == Region::Kind::Imported) found.peer = &region->import().peer();
    if (!found.data)
      found = {address, bytes, region->import().map_part(address - region->address, bytes), found.peer};
    if (!found.data) return nullptr;
    hold(region->backing);
    if (cached_count_ == cache_.size()) clear_cache();
    index = cached_count_++;
    cache_[index] = found;
  }
  hint = index;
  return &cache_[index];
} catch (...) {
  return nullptr;
}

bool KernelHost::is_device_memory(uint64_t address, uint64_t bytes) const {
  const std::optional<Region> region = space_.find(address, bytes);
  return region && region->kind != Region::Kind::PinnedHost &&
         fits(address - region->address, bytes, region->bytes);
}

// A placeholder points into the arguments, which a device keeps in its own memory.
std::byte* KernelHost::find_in_args(uint64_t address, uint64_t bytes) const {
  const bool inside = fits(address - reinterpret_cast<uint64_t>(args), bytes, args_bytes);
  return inside ? reinterpret_cast<std::byte*>(address) : nullptr;
}

[[gnu::always_inline]] inline std::byte* KernelHost::device_memory(uint64_t address, uint64_t bytes) {
  const CachedRegion* cached = find(address, bytes);
  return cached ? cached->at(address) : find_in_args(address, bytes);
}

[[gnu::always_inline]] inline std::byte* KernelHost::user_memory(uint64_t address, uint64_t bytes,
                                                                 bool writable, uint64_t& heap_offset) {
  heap_offset = kNotShared;
  if (space_.may_be_in_heap(address)) {
    if (const CachedRegion* cached = find(address, bytes)) {
      if (cached->heap_offset != kNotShared) {
        heap_offset = cached->heap_offset + (address - cached->address);
        if (shared_addresses_.empty() || shared_addresses_.back() != cached->address)
          shared_addresses_.push_back(cached->address);
      }
      return cached->at(address);
    }
    if (space_.is_in_heap(address)) return nullptr;
  }
  if (!strict_ && trusts_host_addresses_) return reinterpret_cast<std::byte*>(address);
  return validate_user_memory(address, bytes, writable);
}

[[gnu::noinline]] std::byte* KernelHost::validate_user_memory(uint64_t address, uint64_t bytes,
                                                              bool writable) {
  if (std::byte* on_device = device_memory(address, bytes); on_device || strict_) return on_device;
  const bool overruns_region = [&] {
    const std::optional<Region> region = space_.find(address);
    return region && !fits(address - region->address, bytes, region->bytes);
  }();
  if (overruns_region || !is_accessible(address, bytes, writable)) return nullptr;
  return reinterpret_cast<std::byte*>(address);
}

inline std::byte* KernelHost::map_peer_memory(uint64_t peer, uint64_t heap_offset, uint64_t bytes) {
  const CachedRegion* cached = find(peer, 1);
  if (!cached) return nullptr;
  if (std::byte* data = cached->peer ? cached->peer->find_in_window(heap_offset, bytes) : nullptr) [[likely]]
    return data;
  return map_outside_window(cached->peer, heap_offset, bytes);
}

// A null `peer` means this process.
[[gnu::noinline]] std::byte* KernelHost::map_outside_window(Peer* peer, uint64_t heap_offset,
                                                            uint64_t bytes) noexcept try {
  constexpr uint64_t kTemporaryAlignment =
      2 * MiB;  // So that one mapping contains several slices of a reduction.
  if (!peer) {
    const std::shared_ptr<Mapping> segment = space_.find_heap_segment(heap_offset);
    if (!segment) return nullptr;
    hold(segment);
    return segment->find(heap_offset, bytes);
  }
  if (!fits(heap_offset, bytes, peer->heap_bytes())) return nullptr;
  for (const auto& [owner, mapping] : temporary_mappings_ | std::views::reverse) {
    if (std::byte* data = owner == peer ? mapping->find(heap_offset, bytes) : nullptr) return data;
  }
  if (std::byte* data = peer->add_window(heap_offset, bytes)) return data;

  const uint64_t start = round_down(heap_offset, kTemporaryAlignment);
  const uint64_t length = round_up(heap_offset + bytes, kTemporaryAlignment) - start;
  held_generation_ = UINT64_MAX;  // Makes release_stale() unmap it.
  return temporary_mappings_.emplace_back(peer, peer->map_pages(start, length))
      .second->find(heap_offset, bytes);
} catch (...) {
  return nullptr;
}

bool KernelHost::read_peer(uint64_t peer, std::byte* to, uint64_t host_address, uint64_t bytes) {
  if (strict_ || hardware().peer_reads_forbidden.load(std::memory_order_relaxed)) return false;
  const CachedRegion* cached = find(peer, 1);
  if (!cached) return false;
  if (cached->peer) return cached->peer->read_host_memory(to, host_address, bytes);
  if (!is_accessible(host_address, bytes, false)) return false;
  std::copy_n(reinterpret_cast<const std::byte*>(host_address), bytes, to);
  return true;
}

}  // namespace aiv::mock
