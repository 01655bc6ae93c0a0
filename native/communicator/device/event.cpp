#include "communicator/device/event.h"

#include "communicator/device/context.h"
#include "communicator/device/process.h"

namespace aiv {

Event::Event(const Device& device, aclrtStream stream) : device_(device), fork_generation_(fork_generation) {
  AIV_ACL(device.acl, aclrtCreateEventExWithFlag, &handle_, ACL_EVENT_SYNC);
  try {
    AIV_ACL(device.acl, aclrtRecordEvent, handle_, stream);
  } catch (...) {
    device.acl.aclrtDestroyEvent(handle_);
    throw;
  }
}

// The runtime keeps an event until its record and the waits for it have run.
Event::~Event() {
  if (fork_generation_ != fork_generation) return;
  try {
    const ContextScope scope(device_.acl, device_.context);
    AIV_ACL(device_.acl, aclrtDestroyEvent, handle_);
  } catch (const Error&) {
    // A destructor cannot report it, and the call's result does not depend on it.
  }
}

void Event::block(aclrtStream stream) const { AIV_ACL(device_.acl, aclrtStreamWaitEvent, stream, handle_); }

bool Event::is_pending() const {
  aclrtEventRecordedStatus status = ACL_EVENT_RECORDED_STATUS_COMPLETE;
  if (device_.acl.aclrtQueryEventStatus(handle_, &status) != ACL_SUCCESS) {
    device_.acl.aclGetRecentErrMsg();
    return false;
  }
  return status == ACL_EVENT_RECORDED_STATUS_NOT_READY;
}

bool is_stream_capturing(const Acl& acl, aclrtStream stream) {
  aclmdlRICaptureStatus status = ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  aclmdlRI model = nullptr;
  const aclError code = acl.aclmdlRICaptureGetInfo(stream, &status, &model);
  if (code == ACL_ERROR_RT_FEATURE_NOT_SUPPORT) {
    acl.aclGetRecentErrMsg();
    return false;
  }
  acl.check(code, "aclmdlRICaptureGetInfo");
  return status != ACL_MODEL_RI_CAPTURE_STATUS_NONE;
}

}  // namespace aiv
