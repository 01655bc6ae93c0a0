// The launcher's events, for the log and the profiler.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "acl/types.h"
#include "launcher/release.h"

namespace aiv {

struct LaunchRecord {
  const Kernel& kernel;
  const Release& release;
  uint32_t num_blocks;
  std::span<const std::byte> args;  // Valid until this thread's next launch.
  uint32_t timeout_us;
  aclrtStream stream;
  const std::string& communicator;
  int64_t begin_ns, end_ns;  // Around the calls that queue it, on the monotonic clock.
};

// Called on the thread that did the work, with none of the launcher's locks held.
struct Observer {
  void (*on_load)(const std::string& binary_path);
  void (*on_launch)(const LaunchRecord& record);
};

// Null while there is no listener, so that a launch then costs one load.
inline std::atomic<const Observer*> active_observer{nullptr};

}  // namespace aiv
