// Tiny kernels that exercise the mock's streams and services. Their arguments are 64-bit words.
#include <atomic>
#include <cstring>

#include "mock_acl/kernel_abi.h"

using namespace aiv::mock;

namespace {

uint64_t word(const KernelCall* call, size_t index) {
  return reinterpret_cast<const uint64_t*>(call->args)[index];
}

uint64_t* device_words(KernelCall* call, uint64_t address, uint64_t count) {
  return reinterpret_cast<uint64_t*>(call->services->device_memory(call, address, count * 8));
}

Step fault(KernelCall* call, const char* reason) {
  call->services->fault(call, reason);
  return Step::Faulted;
}

// The parameter metadata of `append`. A record's first word is its type and, in the high half, its length.
// clang-format off
[[gnu::used, gnu::section(".ascend.meta.append")]] const uint32_t kAppendMetadata[] = {
    1 | 4 << 16, 3,             // A vector kernel.
    16 | 12 << 16, 2, 16, 0,    // Two parameters, 16 bytes.
    17 | 16 << 16, 0, 1, 8, 8,  // Index, ordinal, offset, size.
    17 | 16 << 16, 0, 0, 0, 8,
};
// clang-format on

}  // namespace

extern "C" {

// (log, value): log[++log[0]] = value.
Step append(KernelCall* call) noexcept {
  uint64_t* log = device_words(call, word(call, 0), 1);
  if (!log) return fault(call, "no log there");
  log[++log[0]] = word(call, 1);
  return Step::Done;
}

// (gate): blocks until gate[0] is set. Sets gate[1] on starting, and counts cancellations in gate[2].
Step await_gate(KernelCall* call) noexcept {
  auto& gate = *reinterpret_cast<uint64_t**>(call->scratch);
  if (call->phase == Phase::Start) {
    gate = device_words(call, word(call, 0), 3);
    std::atomic_ref<uint64_t>{gate[1]}.store(1);
  }
  if (call->phase == Phase::Cancel) ++gate[2];
  return std::atomic_ref(gate[0]) ? Step::Done : Step::Blocked;
}

// (gate, address): await_gate, for a kernel that has obtained the heap offset of `address`.
Step share_and_await_gate(KernelCall* call) noexcept {
  uint64_t offset;
  if (call->phase == Phase::Start) call->services->user_memory(call, word(call, 1), 8, true, &offset);
  return await_gate(call);
}

Step never_end(KernelCall*) noexcept { return Step::Advanced; }

// (out): the block count, the cores and the size of the arguments.
Step describe_launch(KernelCall* call) noexcept {
  uint64_t* out = device_words(call, word(call, 0), 3);
  out[0] = call->num_blocks;
  out[1] = call->vector_cores;
  out[2] = call->args_bytes;
  return Step::Done;
}

// (to, from, bytes, out): copies user memory; out[0] is the source's heap offset.
Step copy_user(KernelCall* call) noexcept {
  uint64_t offset;
  std::byte* to = call->services->user_memory(call, word(call, 0), word(call, 2), true, &offset);
  std::byte* from = call->services->user_memory(call, word(call, 1), word(call, 2), false, &offset);
  if (!to || !from) return fault(call, "bad user memory");
  std::memcpy(to, from, word(call, 2));
  if (uint64_t* out = device_words(call, word(call, 3), 1)) *out = offset;
  return Step::Done;
}

// (to, peer, heap offset): copies one word of a peer's device memory.
Step copy_from_peer(KernelCall* call) noexcept {
  const std::byte* from = call->services->reach(call, word(call, 1), word(call, 2), 8);
  if (!from) return fault(call, "out of reach");
  std::memcpy(device_words(call, word(call, 0), 1), from, 8);
  return Step::Done;
}

// (to, peer, host address): copies one word of a peer's host memory.
Step read_peer(KernelCall* call) noexcept {
  std::byte* to = call->services->device_memory(call, word(call, 0), 8);
  return call->services->read_peer(call, word(call, 1), to, word(call, 2), 8) ? Step::Done
                                                                              : fault(call, "unreadable");
}

}  // extern "C"
