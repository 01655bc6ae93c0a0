/* A runtime whose first function handle is stale. It prints what it gets, and leaves the rest to the mock. */
#include <stdio.h>

#include "acl/functions.h"

aclError aclrtBinaryLoadFromFile(const char* path, aclrtBinaryLoadOptions* options, aclrtBinHandle* binary) {
  printf("load with %zu option: %d = %u\n", options->numOpt, options->options->type,
         options->options->value.isLazyLoad);
  *binary = (aclrtBinHandle)1;
  return ACL_SUCCESS;
}

aclError aclrtBinaryGetFunction(aclrtBinHandle binary, const char* name, aclrtFuncHandle* function) {
  static uintptr_t handles = 0;
  *function = (aclrtFuncHandle)++handles;
  return ACL_SUCCESS;
}

aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle function, uint32_t blocks, aclrtStream stream,
                                       aclrtLaunchKernelCfg* config, void* args, size_t size,
                                       aclrtPlaceHolderInfo* placeholders, size_t placeholder_count) {
  printf("launch handle %zu\n", (size_t)function);
  return function == (aclrtFuncHandle)1 ? ACL_ERROR_RT_INVALID_HANDLE : ACL_SUCCESS;
}
