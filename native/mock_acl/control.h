/* The functions that only the mock has. Each acts on the calling process. Valid C and C++. */
#pragma once

#include "acl/types.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* 0 in strict mode, else 1. */
int aclmockKernelsAddressHostMemory(void);

/* `device` is "910B" or "910_93". `masterIds` has one entry for each of the first `masterCount` devices; the
 * rest get 0. A `timeoutIntervalUs` of 0 means the hardware's default. Unless `allVisible` is 0,
 * ASCEND_RT_VISIBLE_DEVICES hides none. */
aclError aclmockImitate(const char* device, uint32_t server, uint32_t vectorCores, uint64_t timeoutIntervalUs,
                        const int64_t* masterIds, size_t masterCount, int allVisible);

/* Sets the link between two physical devices to a value of rtGetPairPhyDevicesInfo, or to the default with
 * -1. `*previous` becomes the value that undoes the call. aclmockImitate does not change it. */
aclError aclmockOverrideLink(uint32_t physicalId, uint32_t otherPhysicalId, int32_t link, int32_t* previous);

/* Makes kernels unable to read a peer's host memory, as some systems do. Returns the previous setting. */
int aclmockForbidPeerReads(int forbidden);

/* Starts recording every thread's calls and launches. */
aclError aclmockRecord(uint64_t* id);

/* What was recorded since the last read, one JSON object a line. Valid until the next read or stop of `id`.
 */
const char* aclmockReadRecording(uint64_t id);

/* Lets `after` calls of `function` pass, then makes `times` of them do nothing but fail. */
aclError aclmockFail(const char* function, aclError code, const char* message, uint64_t after, uint64_t times,
                     uint64_t* id);

/* How many calls the injection has failed so far. */
uint64_t aclmockFailedCount(uint64_t id);

/* Queues a task that keeps `stream` from advancing until aclmockStop(*id). */
aclError aclmockBlockStream(aclrtStream stream, uint64_t* id);

/* Ends a recording, an injection or a stream block. */
void aclmockStop(uint64_t id);

/* The value of a name in acl/error_codes.h, or -1. */
aclError aclmockErrorCode(const char* name);

/* Call it from a pthread_atfork prepare handler that was registered after the mock was loaded. The child then
 * inherits these `count` results of aclrtMalloc as ordinary, copy-on-write memory. In the parent they stay
 * device memory, but peers can no longer map them. An allocation that peers are accessing is copied instead.
 */
aclError aclmockPrepareFork(void* const* allocations, size_t count);

/* Lets peers map such an allocation again, and keeps its first `bytes`. No thread may write it during the
 * call. Returns 0 while a forked descendant still has it, else 1. With any `allocation`, null included, it
 * also reclaims the freed allocations of descendants that have exited. */
int aclmockRestoreSharing(void* allocation, size_t bytes);

typedef struct aclmockResources {
  uint64_t allocations, hostAllocations, exports, imports, streams, binaries, graphs;
} aclmockResources;

/* Counts what is live. Default streams are left out. */
aclError aclmockGetResources(aclmockResources* resources);
uint64_t aclmockGetEventCount(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
