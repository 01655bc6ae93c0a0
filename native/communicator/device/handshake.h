// The first round of start-up: the ranks exchange their devices and settings, and check that they fit.
#pragma once

#include "communicator/device/device.h"
#include "communicator/peers/coordinator.h"

namespace aiv {

struct Settings {
  uint64_t ccl_bytes;
  bool deterministic;
  bool op_counters;
};

struct PeerInfo {
  int32_t pid;
  int32_t device_index;
  int32_t physical_id;
  uint64_t device_list_hash;  // Of ASCEND_RT_VISIBLE_DEVICES, in which `device_index` counts.
  hccl::DeviceType device_type;
  uint32_t release_index;  // Into kReleases.
  uint32_t vector_cores;
  int64_t master_id;
  int64_t super_pod;
  int64_t server;
  int64_t super_pod_device;
  uint64_t ccl_bytes;
  bool deterministic;
  bool kernels_address_host_memory;

  // Whether a peer on this server counts its device in another list, so that its index is meaningless here.
  bool has_other_device_list(const PeerInfo& peer) const {
    return peer.server == server && peer.device_list_hash != device_list_hash;
  }
};

// These need the device's context. `peers` has every rank's information, by rank.
PeerInfo get_local_info(const Device& device, const Settings& settings);
Topology validate_peer_info(const Device& device, const GroupConfig& config,
                            const std::vector<PeerInfo>& peers);
void enable_peer_access(const Acl& acl, const std::vector<PeerInfo>& peers, uint32_t rank);

}  // namespace aiv
