/* A user's C program: it copies through device memory, runs a kernel, and exits with a kernel still running.
 */
#include <stdio.h>
#include <stdlib.h>

#include "acl/functions.h"
#include "mock_acl/control.h"

#define CHECK(call)                                                  \
  do {                                                               \
    aclError code = (call);                                          \
    if (code != ACL_SUCCESS) {                                       \
      printf("%s gave %d: %s\n", #call, code, aclGetRecentErrMsg()); \
      exit(1);                                                       \
    }                                                                \
  } while (0)

static void use_the_runtime_at_exit(void) {
  const aclError code = aclrtFree(NULL);
  printf("at exit: %d, %s\n", code, aclGetRecentErrMsg());
}

int main(int argc, char** argv) {
  aclrtStream stream;
  aclrtBinHandle binary;
  aclrtFuncHandle append, never_end;
  uint64_t log[2] = {0, 0};
  struct {
    void* log;
    uint64_t value;
  } args = {NULL, 42};

  atexit(use_the_runtime_at_exit);
  CHECK(aclInit(NULL));
  CHECK(aclrtSetDevice(0));
  CHECK(aclrtCreateStream(&stream));
  CHECK(aclrtBinaryLoadFromFile(argv[argc - 1], NULL, &binary));
  CHECK(aclrtBinaryGetFunction(binary, "append", &append));
  CHECK(aclrtBinaryGetFunction(binary, "never_end", &never_end));
  CHECK(aclrtMalloc(&args.log, sizeof log, ACL_MEM_MALLOC_HUGE_FIRST));
  CHECK(aclrtMemcpy(args.log, sizeof log, log, sizeof log, ACL_MEMCPY_HOST_TO_DEVICE));
  CHECK(aclrtLaunchKernelWithHostArgs(append, 1, stream, NULL, &args, sizeof args, NULL, 0));
  CHECK(aclrtSynchronizeStream(stream));
  CHECK(aclrtMemcpy(log, sizeof log, args.log, sizeof log, ACL_MEMCPY_DEVICE_TO_HOST));
  printf("%s: %d, host memory %d\n", aclrtGetSocName(), (int)log[1], aclmockKernelsAddressHostMemory());
  CHECK(aclrtLaunchKernelWithHostArgs(never_end, 1, stream, NULL, &args, sizeof args, NULL, 0));
  return 0;
}
