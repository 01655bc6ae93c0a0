// A launch as the host kernels see it: decoded from whichever struct carried it, and found safe for a device.
#pragma once

#include "hccl/aiv_args.h"
#include "host_kernels/kernel_id.h"
#include "mock_acl/kernel_abi.h"
#include "reduction/reduction.h"

namespace aiv::kernels {

// Counts are in elements, and no count, displacement or sum of them overflows when turned into bytes.
struct Invocation {
  KernelId kernel;
  uint32_t rank;
  uint32_t ranks;
  int32_t tag;
  uint32_t root;           // Broadcast only, else 0.
  hccl::ReduceOp op;       // Reserved unless it reduces.
  reduction::Order order;  // Ranks unless it reduces deterministically.
  uint64_t count;          // The fixed-count collectives only, else 0.

  // These point into the argument bytes, and are null where the kernel does not read them.
  const uint64_t* send_counts;
  const uint64_t* send_displs;
  const uint64_t* recv_counts;
  const uint64_t* recv_displs;
  const uint64_t* count_matrix;

  // The user's buffers, valid for the whole range that the counts address. Null if that range is empty.
  const std::byte* input;
  std::byte* output;
  uint64_t input_heap_offset;  // As KernelServices::user_memory gives them.
  uint64_t output_heap_offset;

  // Every launch setting that the ranks must share beyond the members above, hashed into one word.
  uint64_t shared_settings;

  // Null when op counters are off, or this launch does not touch them.
  int32_t* head_counter;
  int32_t* tail_counter;
  int32_t counter_step;

  // Each rank's FLAG buffer, kFlagBufferBytes long and aligned to 64. Only `ranks` entries are set.
  struct Flags {
    uint64_t address;  // Identifies that rank to the runtime's services.
    std::byte* memory;
  } flags[hccl::kMaxSuperPodRanks];
};

// Fills `invocation`. If a device would hang on this launch or corrupt memory, reports a fault instead and
// returns false.
bool validate_launch(const KernelId& kernel, mock::KernelCall& call, Invocation& invocation);

}  // namespace aiv::kernels
