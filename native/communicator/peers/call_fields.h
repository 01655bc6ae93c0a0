// The descriptor fields of the communicator's own calls.
#pragma once

#include "communicator/peers/call_descriptor.h"
#include "communicator/types/call.h"

namespace aiv {

void describe_call(const Call& call, bool is_captured, uint32_t rank_count, CallDescriptor& descriptor);

// Equal for two calls whose descriptors are identical, and much cheaper than building one.
uint64_t hash_call_fields(const Call& call, bool is_captured);

// CallDescriptor::describe_mismatch's message, with advice that is specific to the collectives.
std::string explain_mismatch(Operation operation, const CallDescriptor& first, uint32_t first_rank,
                             const CallDescriptor& second, uint32_t second_rank);

// Follows the message for all_to_all_v counts that differ.
inline constexpr const char* kCountMismatchAdvice =
    " Make recv_counts agree with the peers' send_counts, or omit them on every rank.";

// Whether the call has send and receive counts that each pair of ranks must compare.
inline bool has_pairwise_counts(const Call& call) {
  return call.operation == Operation::AllToAllV && !call.recv_counts.empty();
}

}  // namespace aiv
