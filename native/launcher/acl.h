// An ACL runtime, reached through dlopen. Callers see the mock only as one capability.
#pragma once

#include <string>

#include "acl/functions.h"
#include "support/error.h"

namespace aiv {

class Acl {
 public:
  // Loads the runtime under `home`/lib64 for the life of the process. An error names the missing file or
  // symbol, and the paths that were tried.
  explicit Acl(const std::string& home);

#define AIV_ACL_MEMBER(result, name, parameters) result(*name) parameters = nullptr;
  ACL_REQUIRED_FUNCTIONS(AIV_ACL_MEMBER)
  ACL_OPTIONAL_FUNCTIONS(AIV_ACL_MEMBER)
#undef AIV_ACL_MEMBER

  const std::string& library_path() const { return library_path_; }

  // False on CANN and in the mock's strict mode.
  bool kernels_address_host_memory() const;

  // Device memory that the host can address is shared memory, which needs these to behave like ordinary
  // memory across a fork. See mock_acl/control.h. Null on CANN.
  aclError (*prepare_fork)(void* const* allocations, size_t count) = nullptr;
  int (*restore_sharing)(void* allocation, size_t bytes) = nullptr;

  // "`function` failed with ACL_ERROR_... (number): the runtime's message".
  std::string describe_failure(aclError code, const char* function) const;

  void check(aclError code, const char* function) const {
    if (code != ACL_SUCCESS) throw_runtime(hccl::Result::Runtime, describe_failure(code, function));
  }

 private:
  std::string library_path_;
  int (*addresses_host_memory_)() = nullptr;
};

// The install whose runtime this process has loaded already, as torch_npu does; empty if there is none.
std::string find_loaded_cann_home();

// Calls an ACL function and throws if it fails.
#define AIV_ACL(acl, function, ...) (acl).check((acl).function(__VA_ARGS__), #function)

}  // namespace aiv
