#include "communicator/device/device.h"

#include "communicator/device/context.h"
#include "support/per_process.h"

namespace aiv {
namespace {

struct Devices {
  std::mutex mutex;
  std::map<std::pair<Launcher*, int32_t>, Device*> opened;
};

aclrtContext open_context(const Acl& acl, int32_t index) {
  // The library that initialised first, such as torch_npu, also finalises.
  if (const aclError code = acl.aclInit(nullptr); code == ACL_ERROR_REPEAT_INITIALIZE) {
    acl.aclGetRecentErrMsg();
  } else {
    acl.check(code, "aclInit");
  }
  uint32_t count = 0;
  AIV_ACL(acl, aclrtGetDeviceCount, &count);
  if (static_cast<uint32_t>(index) >= count) {
    throw_unsupported("local rank ", index, " needs a device of its own, but only ", count,
                      " are visible. Start fewer ranks on this host, or check ASCEND_RT_VISIBLE_DEVICES");
  }
  const ContextScope caller_scope(acl);
  AIV_ACL(acl, aclrtSetDevice, index);
  aclrtContext context = nullptr;
  AIV_ACL(acl, aclrtGetCurrentContext, &context);
  return context;
}

}  // namespace

Device::Device(Launcher& device_launcher, int32_t device_index)
    : launcher(device_launcher),
      acl(launcher.acl()),
      index(device_index),
      context(open_context(acl, index)),
      kernels_address_host_memory(acl.kernels_address_host_memory()),
      host_pool(acl, context, kernels_address_host_memory ? Pool::Memory::Shared : Pool::Memory::Pinned),
      staging_pool(acl, context, Pool::Memory::Device) {}

Device& Device::open(const std::string& home, int32_t index) {
  Launcher& launcher = Launcher::get_instance(home);
  Devices& devices = per_process<Devices>();
  const std::lock_guard lock(devices.mutex);
  Device*& device = devices.opened[{&launcher, index}];
  if (!device) device = new Device(launcher, index);
  return *device;
}

uint64_t Device::trim_all() {
  Devices& devices = per_process<Devices>();
  const std::lock_guard lock(devices.mutex);
  uint64_t bytes = 0;
  for (const auto& [key, device] : devices.opened) {
    if (device) bytes += device->host_pool.trim() + device->staging_pool.trim();
  }
  return bytes;
}

}  // namespace aiv
