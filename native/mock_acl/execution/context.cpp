#include "mock_acl/execution/context.h"

namespace aiv::mock {

void Context::open(int32_t device_id, uint32_t physical) {
  device = device_id;
  physical_id = physical;
  stream_count = 0;
  stop_on_failure = false;
  stopped_ = false;
}

void Context::stop(const AclFailure& failure) {
  const std::lock_guard lock(mutex_);
  if (!stopped_) failure_ = failure;
  stopped_ = true;
}

void Context::throw_failure() const {
  const std::lock_guard lock(mutex_);
  throw failure_;
}

}  // namespace aiv::mock
