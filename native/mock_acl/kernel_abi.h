// The contract between the mock runtime and a host kernel.
//
// A kernel is a C function that never blocks. The runtime calls it until it ends, one call at a time but not
// always on one thread, and decides between calls whether to spin, sleep, time out or abort.
#pragma once

#include <cstddef>
#include <cstdint>

namespace aiv::mock {

enum class Phase : uint32_t {
  Start,
  Resume,
  Cancel,  // The last call of a kernel that was started and is now aborted or has timed out.
};

enum class Step : uint32_t {
  Done,
  Advanced,  // More to do; it returned only to keep the slice short.
  Blocked,   // Nothing moved: it waits for a peer.
  Faulted,   // It has called `fault`. Synchronizing gives ACL_ERROR_RT_VECTOR_CORE_EXCEPTION.
};

inline constexpr size_t kScratchBytes = 256 << 10;
inline constexpr uint64_t kMaxPartialImportBytes = 8 << 20;
inline constexpr uint64_t kNotShared = ~uint64_t{0};

struct KernelCall;

// An `address` is one that the launch carried. A `peer` is any address imported from that peer's process.
struct KernelServices {
  // Where the kernel finds device memory; null unless the range lies in one live allocation or import. Also
  // null for more than kMaxPartialImportBytes of an import that RLIMIT_AS does not allow mapping whole.
  std::byte* (*device_memory)(KernelCall* call, uint64_t address, uint64_t bytes);

  // The same, but outside strict mode host memory is accepted too. `*heap_offset` becomes what a peer passes
  // to `reach` for these bytes, or kNotShared if peers cannot map them.
  std::byte* (*user_memory)(KernelCall* call, uint64_t address, uint64_t bytes, bool writable,
                            uint64_t* heap_offset);

  // A range of a peer's device memory, valid until the kernel ends; null if it cannot be mapped.
  std::byte* (*reach)(KernelCall* call, uint64_t peer, uint64_t heap_offset, uint64_t bytes);

  // Copies from a peer's host memory. False if the system forbids it or that process has gone.
  bool (*read_peer)(KernelCall* call, uint64_t peer, std::byte* to, uint64_t host_address, uint64_t bytes);

  // Records why the kernel fails, for aclGetRecentErrMsg.
  void (*fault)(KernelCall* call, const char* reason);

  // Whether the range lies in one live allocation or import. Maps nothing, and is slower than
  // `device_memory`.
  bool (*is_device_memory)(KernelCall* call, uint64_t address, uint64_t bytes);
};

struct KernelCall {
  const KernelServices* services;
  const std::byte* args;  // Aligned to 8, and valid until the kernel ends.
  uint64_t args_bytes;
  uint32_t num_blocks;
  uint32_t vector_cores;  // More blocks than this would never all run.
  Phase phase;
  std::byte* scratch;  // kScratchBytes, aligned to 64, kept between calls. Holds anything at Start.
};

using Kernel = Step (*)(KernelCall* call) noexcept;

}  // namespace aiv::mock
