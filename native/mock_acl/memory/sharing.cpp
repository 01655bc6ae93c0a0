// The exports and imports of an AddressSpace. export_record.h explains the protocol.
#include <unistd.h>

#include "mock_acl/base/errors.h"
#include "mock_acl/memory/address_space.h"

namespace aiv::mock {
namespace {

constexpr uint64_t kRecordBytes =
    sizeof(ExportRecord) + ExportRecord::kMaxImporters * sizeof(AllowedImporter);

// Records go through the file, not the mapping, so that the system orders our writes with a peer's reads.
void write_record(const Heap& heap, uint64_t offset, const void* from, uint64_t bytes) {
  if (!heap.file().write(from, bytes, offset)) {
    throw_acl_error(ACL_ERROR_RT_MEMORY_ALLOCATION,
                    "cannot write the export's record: ", format_system_error(errno));
  }
}

// The object under `key`, which is created again if it has expired.
template <typename Key, typename T, typename Make>
std::shared_ptr<T> get_or_create(std::map<Key, std::weak_ptr<T>>& cached, const Key& key, Make make) {
  std::erase_if(cached, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<T> object = cached[key].lock();
  if (!object) cached[key] = object = make();
  return object;
}

void require_link(const Placement& own, const Placement& owner, bool enable_access) {
  if (own.server != owner.server || own.physical_id == owner.physical_id) return;
  if (own.master_id == owner.master_id) return;
  if (enable_access) hardware().enable_peer_access(own.physical_id, owner.physical_id);
  if (!hardware().has_peer_access(own.physical_id, owner.physical_id)) {
    throw_acl_error(kDriverRejection, "devices ", own.physical_id, " and ", owner.physical_id,
                    " have different master ids; call aclrtDeviceEnablePeerAccess first");
  }
}

}  // namespace

std::string AddressSpace::export_range(uint64_t address, uint64_t bytes, bool open_to_all,
                                       const Placement& placement) {
  const std::lock_guard lock(mutex_);
  const std::optional<Region> region = find_locked(address, bytes);
  if (!region || region->kind != Region::Kind::Device) {
    throw_acl_error(kDriverRejection, as_pointer(address),
                    " is not device memory that this process allocated");
  }
  if (!region->is_shared)
    throw_acl_error(kDriverRejection, as_pointer(address),
                    " is copy-on-write since a fork, and cannot be exported");
  if (address % region->page_bytes != 0) {
    throw_acl_error(kDriverRejection, as_pointer(address), " is not aligned to its page size of ",
                    region->page_bytes);
  }
  if (!fits(address - region->address, bytes, region->bytes)) {
    throw_acl_error(kDriverRejection, bytes, " bytes at ", as_pointer(address),
                    " extend past the end of an allocation of ", region->bytes);
  }
  const ExportRecord record{.token = generate_random_word() | 1,
                            .heap_offset = region->heap_offset + (address - region->address),
                            .bytes = bytes,
                            .identity_address = reinterpret_cast<uint64_t>(&process_identity()),
                            .placement = placement,
                            .open_to_all = open_to_all,
                            .importer_count = 0};
  const uint64_t record_offset = heap_->allocate(kRecordBytes, alignof(ExportRecord));
  heap_->mark_sparse(record_offset, kRecordBytes);
  // Exported memory holds communication buffers, of which host kernels touch only a few pages.
  heap_->mark_sparse(region->heap_offset, region->bytes);
  write_record(*heap_, record_offset, &record, sizeof record);
  const ExportKey key{static_cast<uint32_t>(getpid()), static_cast<uint32_t>(heap_->file().get()),
                      process_identity(), record_offset, record.token};
  return exports_.emplace(key.text(), Export{region->address, record_offset, record}).first->first;
}

void AddressSpace::allow_importers(const std::string& key, std::span<const int32_t> pids,
                                   uint32_t superpod_device_id) {
  const std::lock_guard lock(mutex_);
  const auto found = exports_.find(key);
  if (found == exports_.end())
    throw_acl_error(kDriverRejection, "the key is not one that this process has exported");
  auto& [allocation, record_offset, record] = found->second;
  if (record.open_to_all)
    throw_acl_error(ACL_ERROR_RT_NO_PERMISSION, "the key was exported without an allow-list");

  std::vector<AllowedImporter> added;
  for (const int32_t pid : pids) {
    if (pid != 0 && pid != getpid()) added.push_back({pid, superpod_device_id, read_process_start_time(pid)});
  }
  if (added.empty())
    throw_acl_error(kDriverRejection, "no pid remains after skipping 0 and the exporter's pid");
  if (record.importer_count + added.size() > ExportRecord::kMaxImporters) {
    throw_acl_error(kDriverRejection, "an allow-list holds at most ", ExportRecord::kMaxImporters,
                    " entries");
  }
  write_record(*heap_, record_offset + sizeof record + record.importer_count * sizeof added[0], added.data(),
               added.size() * sizeof added[0]);
  record.importer_count += added.size();
  write_record(*heap_, record_offset, &record, sizeof record);
}

std::shared_ptr<Import> AddressSpace::open_import(const ExportKey& key) {
  Peer::require_alive(key);
  return get_or_create(mapped_, key.text(), [&] {
    const auto peer =
        get_or_create(peers_, key.process_identity, [&] { return std::make_shared<Peer>(key); });
    return std::make_shared<Import>(peer, key);
  });
}

uint64_t AddressSpace::import(const std::string& key, int32_t device, const Placement& placement,
                              bool enable_access) {
  const std::optional<ExportKey> parsed = ExportKey::parse(key);
  if (!parsed) throw_acl_error(kDriverRejection, "the key is unknown");
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Import> imported = open_import(*parsed);
  imported->require_allowed(placement);
  require_link(placement, imported->record().placement, enable_access);

  const uint64_t address = imported->address();
  regions_.try_emplace(address, Region{address, imported->record().bytes, imported->data(),
                                       Region::Kind::Imported, device, kNormalPageBytes, imported});
  ++imports_.try_emplace(key, OpenImport{address, 0}).first->second.count;
  return address;
}

// The ranks of a job have the same RLIMIT_AS and similar heaps, so each needs such a window for every peer.
bool AddressSpace::can_peers_map(const Region& region) const {
  const std::lock_guard lock(mutex_);
  return peers_.size() * Peer::get_window_bytes(region.heap_offset + region.bytes) <=
         get_peer_mapping_budget();
}

void AddressSpace::close(const std::string& key) {
  const std::lock_guard lock(mutex_);
  if (const auto imported = imports_.find(key); imported != imports_.end()) {
    if (--imported->second.count > 0) return;
    regions_.erase(imported->second.address);
    imports_.erase(imported);
    ++generation_;
  } else if (const auto exported = exports_.find(key); exported != exports_.end()) {
    revoke_export(exported);
  } else {
    throw_acl_error(kDriverRejection, "the key is neither imported nor exported by this process");
  }
  reclaim();
}

AddressSpace::Exports::iterator AddressSpace::revoke_export(Exports::iterator exported) {
  heap_->release(exported->second.record_offset, kRecordBytes);
  revoked_tokens_.emplace(exported->second.allocation, exported->second.record.token);
  return exports_.erase(exported);
}

}  // namespace aiv::mock
