// The machine that this process emulates.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "mock_acl/base/process.h"
#include "mock_acl/base/system.h"

namespace aiv::mock {

inline constexpr uint32_t kMaxDevices = 16;

// A device's position in the machine. Export records pass it to other processes.
struct Placement {
  uint32_t server;
  uint32_t physical_id;
  int64_t master_id;

  uint32_t superpod_device_id() const { return server << 22 | physical_id; }
  bool operator==(const Placement&) const = default;
};

// The link between two devices, with the driver's values.
enum class Link : int32_t { Default = -1, Hccs, Pix, Pib, Phb, Sys, Sio, HccsSwitch };

class Hardware {
 public:
  static constexpr uint32_t kMaxServers = 1 << 10;
  static constexpr uint64_t kDefaultTimeoutStepNs = uint64_t{1} << 32;

  const bool strict = is_enabled("PYHCCL_AIV_MOCK_STRICT");
  std::atomic<bool> peer_reads_forbidden{is_enabled("PYHCCL_AIV_MOCK_NO_PEER_READS")};
  std::atomic<bool> shows_all_devices{false};
  std::atomic<bool> is_910_93{false};
  std::atomic<uint32_t> server{0};
  std::atomic<uint32_t> vector_cores{48};
  std::atomic<uint64_t> timeout_step_ns{kDefaultTimeoutStepNs};
  std::array<std::atomic<int64_t>, kMaxDevices> master_ids{};  // By physical id.

  // The address that users get for device memory which is mapped at `data`. In strict mode it lies beyond
  // the address space, so the host faults on it. Arm would ignore a bit of the top byte.
  uint64_t to_device_address(const std::byte* data) const {
    return reinterpret_cast<uint64_t>(data) + (strict ? uint64_t{1} << 54 : 0);
  }

  const char* soc_name() const;
  uint32_t installed_device_count() const { return is_910_93 ? 16 : 8; }

  // Physical ids by device id, after ASCEND_RT_VISIBLE_DEVICES.
  std::vector<uint32_t> visible_devices() const;

  // Rejects with `code` unless the device is visible.
  uint32_t physical_id(int64_t device, int32_t code) const;

  Placement placement(uint32_t physical_id) const { return {server, physical_id, master_ids[physical_id]}; }

  Link get_link(uint32_t physical_id, uint32_t other_physical_id) const;

  // Sets both directions, and returns the previous override. Link::Default removes an override.
  Link override_link(uint32_t physical_id, uint32_t other_physical_id, Link link);

  void enable_peer_access(uint32_t from_physical, uint32_t to_physical);
  bool has_peer_access(uint32_t from_physical, uint32_t to_physical) const;
  void drop_peer_access(uint32_t from_physical) { enabled_peers_[from_physical] = 0; }

 private:
  std::array<std::atomic<uint32_t>, kMaxDevices> enabled_peers_{};  // A bit for each physical id.
  mutable std::mutex links_mutex_;
  std::map<std::pair<uint32_t, uint32_t>, Link> link_overrides_;  // By physical ids, the lower one first.
};

inline Hardware& hardware() { return per_process<Hardware>(); }

}  // namespace aiv::mock
