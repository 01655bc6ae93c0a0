#include "mock_acl/base/hardware.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <sstream>
#include <utility>

#include "mock_acl/base/errors.h"

namespace aiv::mock {

const char* Hardware::soc_name() const {
  const bool all_cores = vector_cores > 40;
  if (is_910_93) return all_cores ? "Ascend910_9391" : "Ascend910_9372";
  return all_cores ? "Ascend910B1" : "Ascend910B3";
}

std::vector<uint32_t> Hardware::visible_devices() const {
  const uint32_t installed = installed_device_count();
  const char* setting = getenv("ASCEND_RT_VISIBLE_DEVICES");
  std::vector<uint32_t> ids;
  if (!setting || shows_all_devices) {
    ids.resize(installed);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }
  // As on a real machine, the list ends at the first entry that names no device.
  std::istringstream list(setting);
  bool ascending = true;
  char separator = ',';
  for (uint32_t id; separator == ',' && list >> id && id < installed; list >> separator) {
    ascending = ascending && (ids.empty() || id > ids.back());
    ids.push_back(id);
  }
  if (ids.empty() || !ascending) {
    throw_acl_error(ACL_ERROR_RT_NO_DEVICE, "ASCEND_RT_VISIBLE_DEVICES is '", setting,
                    "', but must list ids below ", installed, " in ascending order");
  }
  return ids;
}

uint32_t Hardware::physical_id(int64_t device, aclError code) const {
  const std::vector<uint32_t> visible = visible_devices();
  if (device < 0 || device >= std::ssize(visible)) {
    throw_acl_error(code, "there is no device ", device, ": ", visible.size(), " are visible");
  }
  return visible[device];
}

// On 910_93, SIO joins the two dies of a module, and HCCS switches join the modules.
Link Hardware::get_link(uint32_t physical_id, uint32_t other_physical_id) const {
  const std::lock_guard lock(links_mutex_);
  const auto found = link_overrides_.find(std::minmax(physical_id, other_physical_id));
  if (found != link_overrides_.end() && found->second != Link::Default) return found->second;
  if (!is_910_93 || physical_id == other_physical_id) return Link::Hccs;
  return physical_id / 2 == other_physical_id / 2 ? Link::Sio : Link::HccsSwitch;
}

Link Hardware::override_link(uint32_t physical_id, uint32_t other_physical_id, Link link) {
  const std::lock_guard lock(links_mutex_);
  const auto entry =
      link_overrides_.emplace(std::minmax(physical_id, other_physical_id), Link::Default).first;
  return std::exchange(entry->second, link);
}

void Hardware::enable_peer_access(uint32_t from_physical, uint32_t to_physical) {
  constexpr int kMaxEnabledPeers = 8;
  std::atomic<uint32_t>& peers = enabled_peers_[from_physical];
  if (std::popcount(peers | 1u << to_physical) > kMaxEnabledPeers) {
    throw_acl_error(kDriverRejection, "a device can enable access to at most ", kMaxEnabledPeers, " peers");
  }
  peers |= 1u << to_physical;
}

bool Hardware::has_peer_access(uint32_t from_physical, uint32_t to_physical) const {
  return enabled_peers_[from_physical] >> to_physical & 1;
}

}  // namespace aiv::mock
