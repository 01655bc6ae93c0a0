#include "mock_acl/execution/device.h"

#include "mock_acl/execution/graph.h"
#include "mock_acl/execution/stream.h"

namespace aiv::mock {
namespace {

struct Devices {
  struct Use {
    aclrtContext context = nullptr;
    uint64_t count = 0;
  };

  std::mutex mutex;
  std::array<Use, kMaxDevices> uses;
};

}  // namespace

void set_device(int32_t device) {
  const uint32_t physical_id = hardware().physical_id(device, ACL_ERROR_RT_INVALID_DEVICEID);
  Devices& devices = per_process<Devices>();
  const std::lock_guard lock(devices.mutex);
  Devices::Use& use = devices.uses[device];
  if (use.count == 0) {
    const auto prepare = [&](Context& context) {
      context.open(device, physical_id);
      context.default_stream = &create_stream(context, {.is_default = true});
    };
    use.context = table<Context>().create(prepare).handle;
  }
  ++use.count;
  current_context_handle = use.context;
}

bool is_device_set(int32_t device) {
  Devices& devices = per_process<Devices>();
  const std::lock_guard lock(devices.mutex);
  return static_cast<uint32_t>(device) < kMaxDevices && devices.uses[device].count > 0;
}

void reset_device(int32_t device) {
  // A device that is set can be reset even if the machine now emulated has fewer.
  if (!is_device_set(device)) hardware().physical_id(device, ACL_ERROR_RT_INVALID_DEVICEID);
  Devices& devices = per_process<Devices>();
  std::unique_lock lock(devices.mutex);
  Devices::Use& use = devices.uses[device];
  if (use.count == 0) throw_acl_error(ACL_ERROR_RT_CONTEXT_RELEASE_ERROR, "device ", device, " is not set");
  if (--use.count > 0) return;
  const aclrtContext handle = use.context;
  hardware().drop_peer_access(table<Context>().at(handle).physical_id);
  lock.unlock();

  table<Context>().destroy(handle, [](Context& context) {
    table<Stream>().for_each([&](Stream& stream) {
      if (void* live = stream.handle; live && &stream.context() == &context) destroy_stream(live);
    });
    discard_graphs(context);
  });
}

}  // namespace aiv::mock
