#include "communicator/device/handshake.h"

#include <algorithm>
#include <set>

namespace aiv {
namespace {

void check_same_settings(const PeerInfo& first, const PeerInfo& peer, uint32_t rank) {
  const auto require_same = [&](const char* setting, auto get_value) {
    if (get_value(peer) == get_value(first)) return;
    throw Error(ErrorKind::Mismatch, hccl::Result::Para,
                concat(setting, " is ", get_value(first), " on rank 0 but ", get_value(peer), " on rank ",
                       rank, ". It must be the same on every rank."));
  };
  const auto format_bool = [](bool value) { return std::string_view(value ? "True" : "False"); };
  require_same("the CANN release",
               [](const PeerInfo& info) { return std::string_view(kReleases[info.release_index].name); });
  require_same("the device", [](const PeerInfo& info) {
    return std::string_view(info.device_type == hccl::DeviceType::Ascend910B ? "910B" : "910_93");
  });
  require_same("the superpod's id", [](const PeerInfo& info) { return info.super_pod; });
  require_same("buffer_size (HCCL_BUFFSIZE)", [](const PeerInfo& info) { return info.ccl_bytes; });
  require_same("deterministic (HCCL_DETERMINISTIC)",
               [&](const PeerInfo& info) { return format_bool(info.deterministic); });
  require_same("strict mode",
               [&](const PeerInfo& info) { return format_bool(!info.kernels_address_host_memory); });
}

// Returns the link as a mask of aclrtGetDevicesTopo, or nothing if the runtime cannot query it.
std::optional<uint64_t> query_link(const Acl& acl, const PeerInfo& local, const PeerInfo& peer) {
  if (!local.has_other_device_list(peer)) {
    uint64_t mask = 0;
    AIV_ACL(acl, aclrtGetDevicesTopo, static_cast<uint32_t>(local.device_index),
            static_cast<uint32_t>(peer.device_index), &mask);
    return mask;
  }
  if (!acl.rtGetPairPhyDevicesInfo) return std::nullopt;
  int64_t link = 0;
  AIV_ACL(acl, rtGetPairPhyDevicesInfo, static_cast<uint32_t>(local.physical_id),
          static_cast<uint32_t>(peer.physical_id), RT_DEVS_INFO_TYPE_TOPOLOGY, &link);
  return link >= 0 && link < 64 ? uint64_t{1} << link : 0;
}

// Each rank checks its own pairs. A failure reaches the other ranks through the control block.
void check_device_pairs(const Acl& acl, const std::vector<PeerInfo>& peers, uint32_t local_rank) {
  constexpr uint64_t kMeshLinks =
      ACL_RT_DEVS_TOPOLOGY_HCCS | ACL_RT_DEVS_TOPOLOGY_SIO | ACL_RT_DEVS_TOPOLOGY_HCCS_SW;
  const PeerInfo& local = peers[local_rank];
  for (uint32_t rank = 0; rank < peers.size(); ++rank) {
    const PeerInfo& peer = peers[rank];
    if (rank == local_rank || peer.server != local.server) continue;
    const auto [first, second] = std::minmax(local_rank, rank);
    if (peer.physical_id == local.physical_id) {
      throw_unsupported("ranks ", first, " and ", second,
                        " would share a device. List one for each rank in ASCEND_RT_VISIBLE_DEVICES");
    }
    if (local.device_type != hccl::DeviceType::Ascend910B) continue;
    if (const std::optional<uint64_t> link = query_link(acl, local, peer); link && !(*link & kMeshLinks)) {
      throw_unsupported(
          "ranks ", first, " and ", second, " use physical devices ", peers[first].physical_id, " and ",
          peers[second].physical_id,
          ", which have no HCCS link. On 910B the AIV kernels need one between every two ranks: "
          "choose the devices of one mesh in ASCEND_RT_VISIBLE_DEVICES");
    }
  }
}

// A call that no single kernel supports is composed from all_to_all_v, so that one must have a plan.
void check_all_to_all_v_plan(const Topology& topology) {
  const std::vector<uint64_t> zeros(topology.ranks);
  const Collective empty_exchange{.command = hccl::Command::AllToAllV,
                                  .type = hccl::DataType::Uint8,
                                  .send_counts = zeros,
                                  .send_displs = zeros,
                                  .recv_counts = zeros,
                                  .recv_displs = zeros};
  if (Declined why; topology.ranks > 1 && !plan(topology, empty_exchange, &why)) {
    throw_unsupported("no kernel supports ", topology.ranks, " ranks on ", topology.servers,
                      " server(s) with ", topology.vector_cores, " vector cores: ", why.reason);
  }
}

}  // namespace

PeerInfo get_local_info(const Device& device, const Settings& settings) {
  const Acl& acl = device.acl;
  PeerInfo info{};
  info.device_index = device.index;
  if (const char* list = getenv("ASCEND_RT_VISIBLE_DEVICES")) info.device_list_hash = hash_text(list);
  info.release_index = get_index(device.launcher.get_release());
  info.ccl_bytes = settings.ccl_bytes;
  info.deterministic = settings.deterministic;
  info.kernels_address_host_memory = device.kernels_address_host_memory;

  const char* const soc_name = acl.aclrtGetSocName();
  if (!soc_name) acl.check(ACL_ERROR_RT_SOC_VERSION, "aclrtGetSocName");
  info.device_type = parse_device_type(soc_name);
  AIV_ACL(acl, aclrtDeviceGetBareTgid, &info.pid);
  AIV_ACL(acl, aclrtGetPhyDevIdByLogicDevId, device.index, &info.physical_id);
  AIV_ACL(acl, aclrtGetResInCurrentThread, ACL_RT_DEV_RES_VECTOR_CORE, &info.vector_cores);
  const auto index = static_cast<uint32_t>(device.index);
  AIV_ACL(acl, aclrtGetDeviceInfo, index, ACL_DEV_ATTR_SMP_ID, &info.master_id);
  if (info.device_type == hccl::DeviceType::Ascend910_93) {
    AIV_ACL(acl, aclrtGetDeviceInfo, index, ACL_DEV_ATTR_SUPER_POD_ID, &info.super_pod);
    AIV_ACL(acl, aclrtGetDeviceInfo, index, ACL_DEV_ATTR_SUPER_POD_SERVER_ID, &info.server);
    AIV_ACL(acl, aclrtGetDeviceInfo, index, ACL_DEV_ATTR_SUPER_POD_DEVICE_ID, &info.super_pod_device);
  }
  return info;
}

Topology validate_peer_info(const Device& device, const GroupConfig& config,
                            const std::vector<PeerInfo>& peers) {
  const PeerInfo& first = peers[0];
  uint32_t vector_cores = first.vector_cores;  // Block counts must agree, so all ranks use the lowest limit.
  std::set<int64_t> servers;
  for (uint32_t rank = 0; rank < config.ranks; ++rank) {
    check_same_settings(first, peers[rank], rank);
    vector_cores = std::min(vector_cores, peers[rank].vector_cores);
    servers.insert(peers[rank].server);
  }
  if (config.host_ranks.size() != config.ranks && servers.size() == 1) {
    throw_unsupported(
        "AIV kernels span hosts only within a 910_93 superpod. Use the torch.distributed backend \"aiv\"");
  }
  check_device_pairs(device.acl, peers, config.rank);

  const Topology topology{.device = first.device_type,
                          .rank = config.rank,
                          .ranks = config.ranks,
                          .servers = static_cast<uint32_t>(servers.size()),
                          .vector_cores = vector_cores,
                          .ccl_bytes = first.ccl_bytes,
                          .deterministic = first.deterministic,
                          .graph_mode = false,
                          .release = &device.launcher.get_release()};
  check_all_to_all_v_plan(topology);
  return topology;
}

// Devices under one master can access each other already. The next handshake round shows that each peer has
// enabled the reverse direction. aclrtDevicePeerAccessStatus cannot: CANN reads its peer as a physical id.
void enable_peer_access(const Acl& acl, const std::vector<PeerInfo>& peers, uint32_t rank) {
  const PeerInfo& local = peers[rank];
  for (const PeerInfo& peer : peers) {
    if (peer.server != local.server || peer.master_id == local.master_id ||
        local.has_other_device_list(peer)) {
      continue;
    }
    int32_t can_access = 0;
    AIV_ACL(acl, aclrtDeviceCanAccessPeer, &can_access, local.device_index, peer.device_index);
    if (!can_access) {
      throw_unsupported("device ", local.device_index, " has no link to device ", peer.device_index);
    }
    AIV_ACL(acl, aclrtDeviceEnablePeerAccess, peer.device_index, 0);
  }
}

}  // namespace aiv
