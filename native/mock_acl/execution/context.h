// A device's default context, and which one each thread has current.
#pragma once

#include "mock_acl/base/handles.h"
#include "mock_acl/base/hardware.h"

namespace aiv::mock {

class Stream;

class Context : public HandleTarget {
 public:
  static constexpr char kName[] = "context";

  int32_t device;
  uint32_t physical_id;
  Stream* default_stream;
  std::atomic<uint32_t> stream_count;
  std::atomic<bool> stop_on_failure;

  // The core budget of strict mode.
  std::atomic<uint32_t> busy_cores{0};
  std::atomic<uint64_t> submission_count{0};

  Placement placement() const { return hardware().placement(physical_id); }

  // In stop mode, the first failure ends all work in the context until the device is reset.
  void stop(const AclFailure& failure);
  bool stopped() const { return stopped_.load(std::memory_order_acquire); }

  void require_running() const {
    if (stopped()) [[unlikely]]
      throw_failure();
  }

  void open(int32_t device_id, uint32_t physical);

 private:
  [[noreturn]] void throw_failure() const;

  std::atomic<bool> stopped_;
  mutable std::mutex mutex_;
  AclFailure failure_;
};

inline constinit thread_local aclrtContext current_context_handle = nullptr;

inline Context& current_context() {
  Context* context = table<Context>().find(current_context_handle);
  if (!context) [[unlikely]]
    throw_acl_error(ACL_ERROR_RT_CONTEXT_NULL, "this thread has no context; call aclrtSetDevice first");
  return *context;
}

}  // namespace aiv::mock
