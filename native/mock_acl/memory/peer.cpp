#include "mock_acl/memory/peer.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>

#include <cstring>
#include <filesystem>

#include "mock_acl/base/errors.h"
#include "mock_acl/kernel_abi.h"

namespace aiv::mock {
namespace {

// The system lets only the owner's user follow this link.
std::string format_heap_link(const ExportKey& key) { return concat("/proc/", key.pid, "/fd/", key.fd); }

struct PeerMappings {
  std::atomic<uint64_t> budgeted_bytes{0};
  std::atomic<uint64_t> next_partial_address{uint64_t{1} << 55};  // Beyond the host's and strict addresses.
};

// The offset and length of the system's pages, which may be larger than the device's, that contain a range.
std::pair<uint64_t, uint64_t> expand_to_pages(uint64_t offset, uint64_t bytes) {
  const uint64_t start = round_down(offset, system_page_bytes());
  return {start, round_up(offset + std::max<uint64_t>(bytes, 1), system_page_bytes()) - start};
}

}  // namespace

std::unique_ptr<BudgetedMapping> BudgetedMapping::try_create(const FileDescriptor& file, uint64_t offset,
                                                             uint64_t bytes) try {
  std::atomic<uint64_t>& total = per_process<PeerMappings>().budgeted_bytes;
  if (!fits(total, bytes, get_peer_mapping_budget())) return nullptr;
  std::unique_ptr<BudgetedMapping> mapping(new BudgetedMapping(file, offset, bytes));
  total += bytes;
  return mapping;
} catch (const AclFailure&) {
  if (get_address_space_limit() == UINT64_MAX && bytes < GiB) throw;  // Smaller parts would fail too.
  return nullptr;
}

BudgetedMapping::~BudgetedMapping() { per_process<PeerMappings>().budgeted_bytes -= bytes(); }

void Peer::require_alive(const ExportKey& key) {
  std::error_code error;
  const std::string target = std::filesystem::read_symlink(format_heap_link(key), error);
  if (error == std::errc::permission_denied) {
    throw_acl_error(kDriverRejection, "the memory of process ", key.pid, " is not accessible to this user");
  }
  if (!target.starts_with("/memfd:" + format_heap_file_name(key.process_identity))) {
    throw_acl_error(kDriverRejection, "the key is unknown, or process ", key.pid,
                    ", which exported it, has ended");
  }
}

Peer::Peer(const ExportKey& key)
    : pid_(static_cast<int32_t>(key.pid)), identity_(key.process_identity), heap_file_([&] {
        return open(format_heap_link(key).c_str(), O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
      }) {
  const off_t size = heap_file_ ? lseek(heap_file_.get(), 0, SEEK_END) : -1;
  if (size < 0)
    throw_acl_error(kDriverRejection, "cannot open the memory of process ", pid_, ": ",
                    format_system_error(errno));
  heap_bytes_ = size;
}

std::byte* Peer::add_window(uint64_t offset, uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (std::byte* data = find_in_window(offset, bytes)) return data;
  const uint64_t width = std::min(get_window_bytes(offset + bytes), heap_bytes_);
  std::unique_ptr<BudgetedMapping> window = BudgetedMapping::try_create(heap_file_, 0, width);
  if (!window) return nullptr;
  widest_window_.store(windows_.emplace_back(std::move(window)).get(), std::memory_order_release);
  return find_in_window(offset, bytes);
}

std::shared_ptr<Mapping> Peer::map_pages(uint64_t offset, uint64_t bytes) const {
  const auto [start, length] = expand_to_pages(offset, bytes);
  return std::make_shared<Mapping>(heap_file_, start, length);
}

// Each system call also reads the peer's identity word. One call sees one address space, so a match
// identifies the source process. A separate check would race with reuse of the pid.
bool Peer::read_host_memory(std::byte* to, uint64_t address, uint64_t bytes) noexcept {
  if (unreadable_.load(std::memory_order_relaxed)) return false;
  uint64_t done = 0;
  do {
    const uint64_t part = std::min(bytes - done, GiB);  // One call moves less than 2 GiB.
    uint64_t identity = 0;
    const iovec local[] = {{&identity, sizeof identity}, {to + done, part}};
    const iovec remote[] = {{reinterpret_cast<void*>(identity_address_.load()), sizeof identity},
                            {reinterpret_cast<void*>(address + done), part}};
    const ssize_t moved = process_vm_readv(pid_, local, 2, remote, 2, 0);
    if (identity != identity_) {
      if (moved > 0) std::memset(to + done, 0, part);
      if (moved >= 0 || errno != ENOMEM) unreadable_ = true;
      return false;
    }
    if (static_cast<uint64_t>(moved) != sizeof identity + part) return false;
    done += part;
  } while (done < bytes);
  return true;
}

Import::Import(std::shared_ptr<Peer> owner, const ExportKey& key)
    : lock_{std::move(owner), key.token}, record_offset_(key.record_offset) {
  if (!lock_token(peer().heap_file(), key.token)) {
    throw_acl_error(kDriverRejection, "cannot lock the memory of process ", key.pid, ": ",
                    format_system_error(errno));
  }
  record_ = read_record();
  peer().set_identity_address(record_.identity_address);
  const auto [start, length] = expand_to_pages(record_.heap_offset, record_.bytes);
  mapping_ = BudgetedMapping::try_create(peer().heap_file(), start, length);
  address_ = mapping_ ? hardware().to_device_address(data())
                      : per_process<PeerMappings>().next_partial_address.fetch_add(
                            round_up(record_.bytes, kHugePageBytes) + kHugePageBytes);
}

std::byte* Import::map_part(uint64_t offset, uint64_t bytes) {
  if (bytes > kMaxPartialImportBytes) return nullptr;
  offset += record_.heap_offset;
  const std::lock_guard lock(parts_mutex_);
  for (const auto& part : parts_) {
    if (std::byte* data = part->find(offset, bytes)) return data;
  }
  return parts_.emplace_back(peer().map_pages(offset, bytes))->find(offset, bytes);
}

ExportRecord Import::read_record() const {
  ExportRecord record;
  if (!peer().heap_file().read(&record, sizeof record, record_offset_) || record.token != lock_.token ||
      !fits(record.heap_offset, record.bytes, peer().heap_bytes()) ||
      record.importer_count > ExportRecord::kMaxImporters || record.placement.physical_id >= kMaxDevices) {
    throw_acl_error(kDriverRejection, "the key is unknown, or its owner has closed it");
  }
  return record;
}

void Import::require_allowed(const Placement& importer) const {
  const ExportRecord record = read_record();
  const bool same_server = importer.server == record.placement.server;
  if (record.open_to_all && same_server) return;

  std::vector<AllowedImporter> allowed(record.importer_count);
  peer().heap_file().read(allowed.data(), allowed.size() * sizeof allowed[0], record_offset_ + sizeof record);
  const int32_t pid = getpid();
  const uint64_t start_time = read_process_start_time(pid);
  const auto listed = [&](uint32_t device) {
    return std::ranges::count(allowed, AllowedImporter{pid, device, start_time}) > 0;
  };
  if (listed(importer.superpod_device_id()) || (same_server && listed(AllowedImporter::kSameServer))) return;
  throw_acl_error(
      kDriverRejection, "process ", pid, " is not on the key's allow-list; its owner must first call ",
      same_server ? "aclrtIpcMemSetImportPid" : "aclrtIpcMemImportPidInterServer with this device's SDID");
}

}  // namespace aiv::mock
