#pragma once

#include "launcher/acl.h"

namespace aiv {

// Makes a context current on this thread, and then restores the caller's, if it had one.
class ContextScope {
 public:
  explicit ContextScope(const Acl& acl) : acl_(acl) {
    const aclError code = acl.aclrtGetCurrentContext(&previous_);
    if (code == ACL_ERROR_RT_CONTEXT_NULL) {
      acl.aclGetRecentErrMsg();  // Otherwise the next real error would include this message.
      previous_ = nullptr;
    } else {
      acl.check(code, "aclrtGetCurrentContext");
    }
  }

  ContextScope(const Acl& acl, aclrtContext context) : ContextScope(acl) {
    if (previous_ == context) {
      previous_ = nullptr;
    } else {
      AIV_ACL(acl, aclrtSetCurrentContext, context);
    }
  }

  ~ContextScope() {
    if (previous_) acl_.aclrtSetCurrentContext(previous_);
  }

  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  const Acl& acl_;
  aclrtContext previous_ = nullptr;
};

// While any thread captures in global mode, as torch.npu.graph does, the runtime rejects synchronous copies
// on every thread that is not in relaxed mode. Ours never involve the stream that is being captured.
template <typename Action>
void run_in_relaxed_capture_mode(const Acl& acl, Action action) {
  aclmdlRICaptureMode mode = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
  AIV_ACL(acl, aclmdlRICaptureThreadExchangeMode, &mode);
  try {
    action();
  } catch (...) {
    acl.aclmdlRICaptureThreadExchangeMode(&mode);
    throw;
  }
  AIV_ACL(acl, aclmdlRICaptureThreadExchangeMode, &mode);
}

}  // namespace aiv
