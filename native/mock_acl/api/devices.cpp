// Initialization, devices, contexts and peer access.
#include <unistd.h>

#include <algorithm>

#include "mock_acl/api/entry.h"
#include "mock_acl/execution/context.h"
#include "mock_acl/execution/device.h"

using namespace aiv::mock;

namespace {

constexpr int32_t kRuntimeVersion = 9'01'00'000;
constexpr int32_t kDriverVersion = 25'05'00'000;
constexpr uint32_t kMaxPhysicalIds = 64;

struct Initialization {
  std::atomic<bool> done{false};
};

// The physical ids of two different devices.
std::pair<uint32_t, uint32_t> get_physical_ids(int32_t device, int32_t peer) {
  if (device == peer) throw_acl_error(ACL_ERROR_INVALID_PARAM, "device ", device, " cannot be its own peer");
  return {hardware().physical_id(device, ACL_ERROR_RT_INVALID_DEVICEID),
          hardware().physical_id(peer, ACL_ERROR_RT_INVALID_DEVICEID)};
}

int64_t get_device_attribute(const Placement& placement, aclrtDevAttr attribute) {
  switch (attribute) {
    case ACL_DEV_ATTR_CUBE_CORE_NUM:
      return hardware().vector_cores / 2;
    case ACL_DEV_ATTR_VECTOR_CORE_NUM:
      return hardware().vector_cores;
    case ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE:
      return static_cast<int64_t>(read_memory_limit_bytes());
    case ACL_DEV_ATTR_SMP_ID:
      return placement.master_id;
    case ACL_DEV_ATTR_SUPER_POD_DEVICE_ID:
      return placement.superpod_device_id();
    case ACL_DEV_ATTR_SUPER_POD_SERVER_ID:
      return placement.server;
    case ACL_DEV_ATTR_SUPER_POD_ID:
      return 0;
  }
  throw_acl_error(kBadValue, "unknown device attribute ", attribute);
}

}  // namespace

aclError aclInit(const char* configPath) {
  return handle_call(__func__, std::tuple{configPath}, [=]() -> aclError {
    std::atomic<bool>& done = per_process<Initialization>().done;
    if (!done && configPath && *configPath && access(configPath, R_OK) != 0) {
      throw_acl_error(ACL_ERROR_INVALID_FILE, "cannot read ", configPath, ": ", format_system_error(errno));
    }
    return done.exchange(true) ? ACL_ERROR_REPEAT_INITIALIZE : ACL_SUCCESS;
  });
}

const char* aclGetRecentErrMsg() { return take_messages(); }

aclError aclsysGetVersionNum(char* pkgName, int32_t* versionNum) {
  return handle_call(__func__, std::tuple{pkgName, versionNum}, [=] {
    require(pkgName, "pkgName");
    require(versionNum, "versionNum");
    const std::string_view package = pkgName;
    if (package != "runtime" && package != "driver") {
      throw_acl_error(ACL_ERROR_INVALID_PARAM, "unknown package '", package, "'");
    }
    *versionNum = package == "runtime" ? kRuntimeVersion : kDriverVersion;
  });
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  return handle_call(__func__, std::tuple{count}, [=] {
    require(count, "count");
    *count = hardware().visible_devices().size();
  });
}

aclError aclrtSetDevice(int32_t deviceId) {
  return handle_call(__func__, std::tuple{deviceId}, [=] { set_device(deviceId); });
}

aclError aclrtResetDevice(int32_t deviceId) {
  return handle_call(__func__, std::tuple{deviceId}, [=] { reset_device(deviceId); });
}

aclError aclrtGetDevice(int32_t* deviceId) {
  return handle_call(__func__, std::tuple{deviceId}, [=] {
    require(deviceId, "deviceId");
    *deviceId = current_context().device;
  });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return handle_call(__func__, std::tuple{context}, [=]() -> aclError {
    require(context, "context");
    // Callers use this to test for a context, so that result throws nothing and adds no message.
    if (!table<Context>().find(current_context_handle)) return ACL_ERROR_RT_CONTEXT_NULL;
    *context = current_context_handle;
    return ACL_SUCCESS;
  });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return handle_call(__func__, std::tuple{context}, [=] {
    table<Context>().at(context);
    current_context_handle = context;
  });
}

const char* aclrtGetSocName() {
  const char* name = nullptr;
  handle_call(__func__, std::tuple{}, [&] { name = hardware().soc_name(); });
  return name;
}

aclError aclrtGetDeviceInfo(uint32_t deviceId, aclrtDevAttr attr, int64_t* value) {
  return handle_call(__func__, std::tuple{deviceId, attr, value}, [=] {
    require(value, "value");
    const uint32_t physical_id = hardware().physical_id(deviceId, kBadValue);
    *value = get_device_attribute(hardware().placement(physical_id), attr);
  });
}

aclError aclrtGetResInCurrentThread(aclrtDevResLimitType type, uint32_t* value) {
  return handle_call(__func__, std::tuple{type, value}, [=] {
    require(value, "value");
    if (type > ACL_RT_DEV_RES_VECTOR_CORE) throw_acl_error(kBadValue, "unknown resource ", type);
    const bool vector = type == ACL_RT_DEV_RES_VECTOR_CORE;
    *value = get_device_attribute(current_context().placement(),
                                  vector ? ACL_DEV_ATTR_VECTOR_CORE_NUM : ACL_DEV_ATTR_CUBE_CORE_NUM);
  });
}

aclError aclrtGetOpTimeOutInterval(uint64_t* interval) {
  return handle_call(__func__, std::tuple{interval}, [=] {
    require(interval, "interval");
    current_context();
    *interval = hardware().timeout_step_ns.load(std::memory_order_relaxed) / 1000;
  });
}

aclError aclrtGetPhyDevIdByLogicDevId(int32_t logicDevId, int32_t* phyDevId) {
  return handle_call(__func__, std::tuple{logicDevId, phyDevId}, [=] {
    require(phyDevId, "phyDevId");
    if (logicDevId < 0) throw_acl_error(kBadValue, "logicDevId=", logicDevId, " is negative");
    *phyDevId = static_cast<int32_t>(hardware().physical_id(logicDevId, ACL_ERROR_RT_INVALID_DEVICEID));
  });
}

aclError aclrtGetDevicesTopo(uint32_t deviceId, uint32_t otherDeviceId, uint64_t* value) {
  return handle_call(__func__, std::tuple{deviceId, otherDeviceId, value}, [=] {
    require(value, "value");
    const Link link =
        hardware().get_link(hardware().physical_id(deviceId, ACL_ERROR_RT_INVALID_DEVICEID),
                            hardware().physical_id(otherDeviceId, ACL_ERROR_RT_INVALID_DEVICEID));
    *value = uint64_t{1} << static_cast<int32_t>(link);
  });
}

aclError rtGetPairPhyDevicesInfo(uint32_t devId, uint32_t otherDevId, int32_t infoType, int64_t* val) {
  return handle_call(__func__, std::tuple{devId, otherDevId, infoType, val}, [=] {
    require(val, "val", kBadValue);
    if (infoType != RT_DEVS_INFO_TYPE_TOPOLOGY) throw_acl_error(kBadValue, "unknown infoType ", infoType);
    if (const uint32_t id = std::max(devId, otherDevId); id >= hardware().installed_device_count()) {
      throw_acl_error(ACL_ERROR_RT_INVALID_DEVICEID, "there is no physical device ", id);
    }
    *val = static_cast<int64_t>(hardware().get_link(devId, otherDevId));
  });
}

aclError aclrtDeviceCanAccessPeer(int32_t* canAccessPeer, int32_t deviceId, int32_t peerDeviceId) {
  return handle_call(__func__, std::tuple{canAccessPeer, deviceId, peerDeviceId}, [=] {
    get_physical_ids(deviceId, peerDeviceId);
    require(canAccessPeer, "canAccessPeer", kBadValue);
    *canAccessPeer = 1;
  });
}

aclError aclrtDeviceEnablePeerAccess(int32_t peerDeviceId, uint32_t flags) {
  return handle_call(__func__, std::tuple{peerDeviceId, flags}, [=] {
    if (flags != 0) throw_acl_error(ACL_ERROR_FEATURE_UNSUPPORTED, "flags must be 0, not ", flags);
    const auto [own, peer] = get_physical_ids(current_context().device, peerDeviceId);
    hardware().enable_peer_access(own, peer);
  });
}

aclError aclrtDevicePeerAccessStatus(int32_t deviceId, int32_t peerDeviceId, int32_t* status) {
  return handle_call(__func__, std::tuple{deviceId, peerDeviceId, status}, [=] {
    require(status, "status");
    const uint32_t own = hardware().physical_id(deviceId, ACL_ERROR_RT_INVALID_DEVICEID);
    // Contrary to its manual, CANN passes `peerDeviceId` to the driver as a physical id.
    const auto peer = static_cast<uint32_t>(peerDeviceId);
    if (peer >= kMaxPhysicalIds) throw_acl_error(kBadValue, "there is no physical device ", peerDeviceId);
    current_context();
    const std::vector<uint32_t> visible = hardware().visible_devices();
    const auto seen = std::ranges::find(visible, peer);
    // Unless this process has set the peer device too, the reverse direction is unknown and assumed enabled.
    *status = seen != visible.end() && hardware().has_peer_access(own, peer) &&
              (hardware().has_peer_access(peer, own) ||
               !is_device_set(static_cast<int32_t>(seen - visible.begin())));
  });
}
