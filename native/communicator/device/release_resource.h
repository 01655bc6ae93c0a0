#pragma once

#include "launcher/acl.h"

namespace aiv {

// Releases a runtime resource, keeping the first failure of a series in `first_error`. After a failure
// it retries once, since the caller is about to discard the handle.
template <typename Function, typename Handle>
void release_resource(std::string& first_error, const Acl& acl, Function function, const char* name,
                      Handle handle) {
  const aclError code = function(handle);
  if (code == ACL_SUCCESS) return;
  const std::string failure = acl.describe_failure(code, name);
  if (first_error.empty()) first_error = failure;
  if (function(handle) != ACL_SUCCESS) acl.aclGetRecentErrMsg();
}

#define AIV_RELEASE(first_error, acl, function, handle) \
  release_resource(first_error, acl, (acl).function, #function, handle)

}  // namespace aiv
