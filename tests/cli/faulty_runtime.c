/* A runtime that replaces one function of the mock with a faulty one. */
#include <dlfcn.h>
#include <stdlib.h>

#include "acl/functions.h"

#define REAL(name) ((__typeof__(&name))dlsym(dlopen(MOCK, RTLD_NOW), #name))

#ifdef SHORT_COPIES
aclError aclrtMemcpyAsync(void* to, size_t capacity, const void* from, size_t count, aclrtMemcpyKind kind,
                          aclrtStream stream) {
  const int is_short = kind == ACL_MEMCPY_DEVICE_TO_HOST && count > 100000;
  return REAL(aclrtMemcpyAsync)(to, capacity, from, count - is_short, kind, stream);
}
#endif

#ifdef CRASHES_ON_A_COUNT_MATRIX
aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle function, uint32_t blocks, aclrtStream stream,
                                       aclrtLaunchKernelCfg* config, void* args, size_t size,
                                       aclrtPlaceHolderInfo* placeholders, size_t placeholder_count) {
  /* The matrix follows the common members. On the 910B all_to_all fills it too. */
  if (size > 384 && ((uint64_t*)args)[384 / 8] != 0) _Exit(9);
  return REAL(aclrtLaunchKernelWithHostArgs)(function, blocks, stream, config, args, size, placeholders,
                                             placeholder_count);
}
#endif
