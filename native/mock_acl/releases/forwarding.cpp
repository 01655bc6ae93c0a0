// The libacl_rt.so of one release's home. CMakeLists.txt generates the list of its functions.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "acl/functions.h"
#include "mock_acl/control.h"

namespace {

// A runtime that is already loaded comes first, so that a copy of this home works too.
void* open_runtime() {
  if (void* loaded = dlopen("libpyhccl_aiv_mock_acl.so", RTLD_NOW | RTLD_NOLOAD)) return loaded;
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&open_runtime), &self);
  const char* const slash = std::strrchr(self.dli_fname, '/');
  char path[FILENAME_MAX];
  std::snprintf(path, sizeof path, "%.*s../../../mock_home/lib64/libacl_rt.so",
                slash ? static_cast<int>(slash + 1 - self.dli_fname) : 0, self.dli_fname);
  return dlopen(path, RTLD_NOW);
}

void* const runtime = open_runtime();

// Like the dynamic loader, it ends a process that calls a function which cannot be resolved.
template <typename Function>
Function* resolve_function(const char* name) {
  if (void* function = runtime ? dlsym(runtime, name) : nullptr) return reinterpret_cast<Function*>(function);
  std::fprintf(stderr, "%s: this release home needs the mock runtime, ../../mock_home/lib64/libacl_rt.so\n",
               name);
  std::abort();
}

}  // namespace

#define FORWARD(result, name, parameters, arguments)                      \
  result name parameters {                                                \
    static const auto function = resolve_function<decltype(name)>(#name); \
    return function arguments;                                            \
  }

#include "forwarders.inc"

// The controls that the launcher looks up beside the ACL functions.
FORWARD(int, aclmockKernelsAddressHostMemory, (void), ())
FORWARD(aclError, aclmockPrepareFork, (void* const* allocations, size_t count), (allocations, count))
FORWARD(int, aclmockRestoreSharing, (void* allocation, size_t bytes), (allocation, bytes))

aclError aclsysGetVersionNum(char* pkgName, int32_t* versionNum) {
  const aclError code = resolve_function<decltype(aclsysGetVersionNum)>(__func__)(pkgName, versionNum);
  if (code == ACL_SUCCESS && std::strcmp(pkgName, "runtime") == 0) *versionNum = AIV_RUNTIME_VERSION;
  return code;
}
