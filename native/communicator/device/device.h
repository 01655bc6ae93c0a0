// One NPU, real or emulated. Its arrays outlive every communicator, so it is never reset.
#pragma once

#include "communicator/device/pool.h"
#include "launcher/launcher.h"

namespace aiv {

class Device {
 public:
  // Returns the device with this index under the runtime installed at `home`.
  static Device& open(const std::string& home, int32_t index);

  // Frees the cached memory of every device, and returns its size in bytes.
  static uint64_t trim_all();

  Launcher& launcher;
  const Acl& acl;
  const int32_t index;
  const aclrtContext context;
  const bool kernels_address_host_memory;
  Pool host_pool;     // For `comm.empty`, large results and what the host computes on.
  Pool staging_pool;  // Used only where kernels cannot address host memory.

 private:
  Device(Launcher& device_launcher, int32_t device_index);
};

}  // namespace aiv
