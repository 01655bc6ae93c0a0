#include "communicator/device/workspace.h"

namespace aiv {
namespace {

// One allocation holds all of a rank's buffers, since an NPU exports whole, dedicated allocations best.
constexpr uint64_t kSetBytes = hccl::kDataBufferBytes + hccl::kFlagBufferBytes;
constexpr uint64_t get_data_offset(size_t set) { return set * kSetBytes; }
constexpr uint64_t get_flags_offset(size_t set) { return get_data_offset(set) + hccl::kDataBufferBytes; }
constexpr uint64_t get_info_offset(size_t set) { return 2 * kSetBytes + set * hccl::kInfoTableBytes; }
constexpr uint64_t kCountersOffset = get_info_offset(2);
constexpr uint64_t kCounterStride = 64;
constexpr uint64_t kScratchOffset = kCountersOffset + 4 * KiB;
constexpr uint64_t kCclOffset = 2 * kSetBytes + 2 * MiB;
constexpr uint64_t kCclPaddingBytes = 4 * KiB;  // The cross-node all_reduce writes up to 3064 bytes past CCL.
constexpr uint64_t kZeroedDataBytes = 4 * MiB;  // The end of DATA, which lies just before FLAG.

}  // namespace

struct Workspace::Export {
  uint64_t offset;  // Of the buffers within what was exported.
  char key[ACL_IPC_KEY_SIZE];
};

Topology Workspace::connect(Coordinator& coordinator, const Settings& settings) {
  spans_hosts_ = coordinator.spans_hosts();
  const std::vector<PeerInfo> peers = coordinator.gather(get_local_info(device_, settings));
  const Topology topology = validate_peer_info(device_, coordinator.config(), peers);
  device_.launcher.register_kernels();
  if (topology.ranks == 1) return topology;

  enable_peer_access(device_.acl, peers, topology.rank);
  const std::vector<Export> exports = coordinator.gather(allocate(settings, peers, topology.rank));
  try {
    import(peers, exports, topology.rank);
  } catch (const Error&) {
    std::this_thread::sleep_for(kCheckInterval);  // A dying process loses its memory before its lock.
    coordinator.diagnose_failure();
    throw;
  }
  return topology;
}

std::byte* Workspace::get_scratch() const { return memory_ + kScratchOffset; }

Workspace::Export Workspace::allocate(const Settings& settings, const std::vector<PeerInfo>& peers,
                                      uint32_t rank) {
  const Acl& acl = device_.acl;
  const uint64_t bytes = kCclOffset + settings.ccl_bytes + kCclPaddingBytes;
  void* allocated = nullptr;
  AIV_ACL(acl, aclrtMalloc, &allocated, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
  memory_ = static_cast<std::byte*>(allocated);
  for (size_t set = 0; set < std::size(sets_); ++set) {
    constexpr uint64_t kZeroed = kZeroedDataBytes + hccl::kFlagBufferBytes;
    AIV_ACL(acl, aclrtMemset, memory_ + get_flags_offset(set) - kZeroedDataBytes, kZeroed, 0, kZeroed);
  }
  if (settings.op_counters) {
    const int32_t cells[3][kCounterStride / sizeof(int32_t)] = {{0}, {0}, {1}};
    AIV_ACL(acl, aclrtMemcpy, memory_ + kCountersOffset, sizeof(cells), cells, sizeof(cells),
            ACL_MEMCPY_HOST_TO_DEVICE);
    const uint64_t head = reinterpret_cast<uint64_t>(memory_) + kCountersOffset;
    counters_ = {head, head + kCounterStride, head + 2 * kCounterStride};
  }

  aclrtPtrAttributes attributes{};
  AIV_ACL(acl, aclrtPointerGetAttributes, memory_, &attributes);
  Export exported{};
  exported.offset = attributes.pageSize == 0 ? 0 : reinterpret_cast<uint64_t>(memory_) % attributes.pageSize;
  AIV_ACL(acl, aclrtIpcMemGetExportKey, memory_ - exported.offset, bytes + exported.offset, exported.key,
          sizeof(exported.key), 0);
  export_key_ = exported.key;

  for (uint32_t peer = 0; peer < peers.size(); ++peer) {
    if (peer == rank) continue;
    int32_t pid = peers[peer].pid;
    if (peers[peer].server == peers[rank].server) {
      AIV_ACL(acl, aclrtIpcMemSetImportPid, exported.key, &pid, 1);
    } else {
      aclrtServerPid remote{static_cast<uint32_t>(peers[peer].super_pod_device), &pid, 1};
      AIV_ACL(acl, aclrtIpcMemImportPidInterServer, exported.key, &remote, 1);
    }
  }
  return exported;
}

void Workspace::import(const std::vector<PeerInfo>& peers, const std::vector<Export>& exports,
                       uint32_t rank) {
  const Acl& acl = device_.acl;
  const PeerInfo& local = peers[rank];
  for (uint32_t peer = 0; peer < exports.size(); ++peer) {
    auto base = reinterpret_cast<uint64_t>(memory_);
    if (peer != rank) {
      const bool enables_link = local.has_other_device_list(peers[peer]);
      void* mapped = nullptr;
      AIV_ACL(acl, aclrtIpcMemImportByKey, &mapped, exports[peer].key, enables_link);
      imported_keys_.emplace_back(exports[peer].key);
      base = reinterpret_cast<uint64_t>(mapped) + exports[peer].offset;
    }
    ccl_.push_back(base + kCclOffset);
    for (size_t set = 0; set < std::size(sets_); ++set) {
      sets_[set].data.push_back(base + get_data_offset(set));
      sets_[set].flags.push_back(base + get_flags_offset(set));
    }
  }
  for (size_t set = 0; set < std::size(sets_); ++set) {
    std::vector<uint64_t> table;
    for (size_t peer = 0; peer < ccl_.size(); ++peer)
      table.insert(table.end(), {ccl_[peer], sets_[set].flags[peer]});
    AIV_ACL(acl, aclrtMemcpy, memory_ + get_info_offset(set), hccl::kInfoTableBytes, table.data(),
            table.size() * sizeof(uint64_t), ACL_MEMCPY_HOST_TO_DEVICE);
    sets_[set].info_table = reinterpret_cast<uint64_t>(memory_) + get_info_offset(set);
  }
}

}  // namespace aiv
