// The sizes at which the host kernels change protocol, measured by benchmarks/collectives.py on a 2-core
// EPYC.
#pragma once

#include "support/units.h"

namespace aiv::kernels {

// From this size a message is read from, or written to, a peer's device memory in place. That saves a copy
// but costs a second step.
inline constexpr uint64_t kMinRemoteAccessBytes = 8 * KiB;

// From this size the extra step is negligible, so a remote write is offered even if it is unlikely to be
// accepted.
inline constexpr uint64_t kMinAlwaysOfferedBytes = 512 * KiB;

// From this size the one receiver of a broadcast copies half of it.
inline constexpr uint64_t kMinSplitBroadcastBytes = 8 * MiB;

// From this size a message in host memory is read with process_vm_readv. Below it two copies in cache are
// faster.
inline constexpr uint64_t kMinCrossMemoryAttachBytes = 16 * MiB;

// From this size a round's output would only evict other data from the caches, so it uses non-temporal
// stores.
inline constexpr uint64_t kMinNonTemporalBytes = 8 * MiB;

// From this size a message for several peers is copied once, into the shared staging buffer.
inline constexpr uint64_t kMinSharedStagingBytes = 1 * KiB;

// The chunks of a staged message, which stay in cache between their two copies.
inline constexpr uint64_t kStagedChunkBytes = 128 * KiB;

// The maximum size of one copy. Up to here glibc copies with `rep movsb`, which unlike vector stores need
// not fetch the lines that a peer has read before it overwrites them.
inline constexpr uint64_t kMaxCopyBytes = 512 * KiB;

// Up to this many bytes read from peers, every rank reduces the whole tensor itself, in one round.
inline constexpr uint64_t kMaxOneRoundAllReduceBytes = 32 * KiB;

// A longer all_reduce gathers each rank's slice as soon as it is reduced, while it is still in cache.
inline constexpr uint64_t kAllReduceSliceBytes = 256 * KiB;

}  // namespace aiv::kernels
