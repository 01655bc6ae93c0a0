#include "launcher/acl.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

namespace aiv {
namespace {

// The second is the older name of the same API.
constexpr const char* kLibraryNames[] = {"libacl_rt.so", "libascendcl.so"};

constexpr const char* kMockSymbol = "aclmockKernelsAddressHostMemory";

// Handles are never closed: torch_npu may share the copy, and its threads outlive us.
void* open_library(const std::string& name, int flags) { return dlopen(name.c_str(), RTLD_NOW | flags); }

// A copy that is loaded already comes first, since handles of two copies are not interchangeable.
void* open_runtime(const std::string& home, std::string& path) {
  std::string attempts;
  for (const int flags : {RTLD_NOLOAD, 0}) {
    for (const char* name : kLibraryNames) {
      path = home + "/lib64/" + name;
      if (void* library = open_library(path, flags)) return library;
      if (flags == RTLD_NOLOAD) continue;
      const std::string reason = dlerror();
      attempts += "\n  " + (reason.starts_with(path) ? reason : path + ": " + reason);
    }
  }
  throw_runtime(hccl::Result::Unavail, "cannot load the ACL runtime of the CANN install at ", home, ":",
                attempts,
                "\nInstall CANN 8.5.0 or later and source its set_env.sh, which sets ASCEND_HOME_PATH and "
                "LD_LIBRARY_PATH.");
}

const char* get_error_name(aclError code) {
  switch (code) {
#define AIV_ERROR_NAME(name, value) \
  case value:                       \
    return #name;
    ACL_ERROR_CODES(AIV_ERROR_NAME)
#undef AIV_ERROR_NAME
  }
  return "an unknown ACL error";
}

}  // namespace

Acl::Acl(const std::string& home) {
  void* const library = open_runtime(home, library_path_);
  const auto resolve = [&]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    return function != nullptr;
  };
  std::string missing;
#define AIV_RESOLVE_REQUIRED(result, name, parameters) \
  if (!resolve(name, #name)) missing += missing.empty() ? #name : ", " #name;
#define AIV_RESOLVE_OPTIONAL(result, name, parameters) resolve(name, #name);
  ACL_REQUIRED_FUNCTIONS(AIV_RESOLVE_REQUIRED)
  ACL_OPTIONAL_FUNCTIONS(AIV_RESOLVE_OPTIONAL)
#undef AIV_RESOLVE_REQUIRED
#undef AIV_RESOLVE_OPTIONAL
  resolve(addresses_host_memory_, kMockSymbol);
  resolve(prepare_fork, "aclmockPrepareFork");
  resolve(restore_sharing, "aclmockRestoreSharing");
  if (!missing.empty()) {
    throw_runtime(hccl::Result::Unavail, "CANN 8.5.0 or later is needed, but ", library_path_, " lacks ",
                  missing);
  }
}

bool Acl::kernels_address_host_memory() const { return addresses_host_memory_ && addresses_host_memory_(); }

std::string Acl::describe_failure(aclError code, const char* function) const {
  std::string text = concat(function, " failed with ", get_error_name(code), " (", code, ")");
  if (const char* message = aclGetRecentErrMsg(); message && *message) text += concat(": ", message);
  text.erase(text.find_last_not_of(" \r\n") + 1);
  return text;
}

std::string find_loaded_cann_home() {
  for (const char* name : kLibraryNames) {
    void* const library = open_library(name, RTLD_NOLOAD);
    link_map* map = nullptr;
    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map) != 0) continue;
    if (dlsym(library, kMockSymbol)) continue;  // A library that links the mock makes it known by this name.
    const std::filesystem::path directory = std::filesystem::path(map->l_name).parent_path();
    if (directory.filename() == "lib64") return directory.parent_path();
  }
  return {};
}

}  // namespace aiv
