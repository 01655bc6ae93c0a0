// How the host kernels use the ranks' FLAG buffers, and why that is safe.
//
// A collective is a series of rounds. In a round, each pair of ranks performs one or more steps, and in
// a step each of the two posts a control message to the other. The first one of a round is the message
// header. Later ones carry the remaining chunks of a staged message, and signal that their writer has
// finished.
//
// A pair has two slots, one in each rank's buffer, and swaps them at every step: a rank writes the slot
// that it has just read. Reading moved those cache lines to its core, so each line crosses between
// cores once per step, not twice. That made staged copies 1.5 times as fast as with a fixed writer per slot.
//
// Ordering. A control message's sequence number is the number of its step. It is stored with release after
// every other access of the step, and loaded with acquire before any access that the message permits. That
// covers the reuse of memory as well as its contents, so it holds on Arm as it does on x86:
//  - A rank writes a slot only after it has acquired and read the peer's message in it. The peer does not
//    touch that slot again until it has acquired the new sequence number.
//  - A peer reads a rank's input, or writes its output, only between acquiring its header and releasing a
//    final message or the next round's header. The rank's kernel does not end before it has acquired one.
//  - A rank rewrites a shared staging buffer in round r + 2, after it has acquired every peer's header of
//    round r + 1, and a peer releases that header only when it has finished round r.
// The one exception is the pair `is_writing` and `cancelled`. Each side stores one and then loads the other,
// which release and acquire do not order, so those two are sequentially consistent.
//
// Step numbers only increase, so nothing needs clearing between launches.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>

#include "hccl/aiv_args.h"
#include "host_kernels/exchange/tuning.h"

namespace aiv::kernels {

inline constexpr uint64_t kCacheLineBytes = 64;

// How a message is transferred. Its sender chooses among the first five.
enum class Protocol : uint8_t {
  Inline,             // It is in the header's cache line, so one transfer brings both signal and data.
  Staged,             // A chunk of it follows each control message.
  SharedStaging,      // All peers read one copy in the sender's shared staging buffer.
  RemoteRead,         // The receiver reads the sender's device memory; `source` is the heap offset.
  CrossMemoryAttach,  // The receiver reads the sender's host memory by syscall; `source` is the address.
  RemoteWrite,        // The sender writes the receiver's device memory, if both headers allow that.
};

struct alignas(kCacheLineBytes) ControlMessage {
  std::atomic<uint32_t> sequence_number;
  uint32_t fingerprint;  // Of what the ranks' launches must share; inverted in all but a header.
  struct Contents {
    uint64_t bytes : 56;  // Of the whole message in a header, of the chunk in a later control message.
    uint64_t protocol : 4;
    uint64_t offers_remote_write : 1;
    uint64_t has_remote_write_target : 1;
    uint64_t requests_staging : 1;  // A CrossMemoryAttach read failed: stage from byte `source` on.
    uint64_t is_final : 1;          // The writer has sent everything, and no longer uses the reader's memory.
  } contents;

  // An inline message overlays these.
  uint64_t source;
  uint64_t remote_write_offset;  // In the writer's heap: where the reader may write its own message.
  uint64_t remote_write_bytes;

  std::byte* get_inline_data() { return reinterpret_cast<std::byte*>(&source); }
  std::byte* get_chunk() { return reinterpret_cast<std::byte*>(this + 1); }
};
inline constexpr uint64_t kMaxInlineBytes = kCacheLineBytes - offsetof(ControlMessage, source);

// What a device's kernels would have left in the buffer since its flags were last cleared.
struct FlagHistory {
  uint32_t nonzero_slots;    // A bit for each 512-byte accumulator slot of the cross-node kernels.
  int32_t last_tag;          // Of a collective.
  bool is_in_sync_sequence;  // The last launch on this buffer was an unfinished step of one.
};

// Only the buffer's owner writes it. The arrays are indexed by peer.
struct ProtocolState {
  // A launch failed, so peers must not write its output.
  alignas(2 * kCacheLineBytes) std::atomic<uint32_t> cancelled;
  alignas(2 * kCacheLineBytes) uint64_t round_count;
  FlagHistory history;
  uint32_t step_counts[hccl::kMaxSuperPodRanks];
  std::atomic<bool> is_writing[hccl::kMaxSuperPodRanks];  // The owner is writing that peer's output now.
};

// Offsets within a FLAG buffer. Its second MiB, which a device needs to stay zero, is not used. A sync
// sequence zeroes the first MiB between two barriers, so nothing there may outlive a launch.
class FlagBufferLayout {
 public:
  static constexpr uint64_t kSharedStagingBytes = 384 * KiB;

  explicit FlagBufferLayout(uint32_t ranks) : slot_bytes_(kSlotsBytes >> std::bit_width(ranks - 1)) {}

  static ProtocolState& get_state(std::byte* flags) {
    return *reinterpret_cast<ProtocolState*>(flags + kStateOffset);
  }

  // The first barrier of a sync sequence sets it, so that the last one can see whether clearing followed.
  static std::byte& get_uncleared_marker(std::byte* flags) { return flags[0]; }

  static std::byte* get_shared_staging(std::byte* flags, uint64_t round) {
    return flags + kSharedStagingOffset + (round & 1) * kSharedStagingBytes;
  }

  ControlMessage& get_slot(std::byte* flags, uint32_t peer) const {
    return *reinterpret_cast<ControlMessage*>(flags + kSlotsOffset + peer * slot_bytes_);
  }

  // Equal chunks reuse the same cache lines in every step. They are whole lines, so no element is split.
  uint64_t get_chunk_bytes(uint64_t message_bytes) const {
    const uint64_t max_bytes = std::min(slot_bytes_ - sizeof(ControlMessage), kStagedChunkBytes);
    if (message_bytes <= max_bytes) return message_bytes;
    return round_up(ceil_div(message_bytes, ceil_div(message_bytes, max_bytes)), kCacheLineBytes);
  }

 private:
  static constexpr uint64_t kSharedStagingOffset = 256 * KiB;
  static constexpr uint64_t kSlotsOffset = 2 * MiB;
  static constexpr uint64_t kSlotsBytes = 2 * MiB - 64 * KiB;
  static constexpr uint64_t kStateOffset = kSlotsOffset + kSlotsBytes;

  static_assert((kSlotsBytes >> std::bit_width(hccl::kMaxSuperPodRanks - 1)) % kCacheLineBytes == 0);
  static_assert(kSharedStagingOffset + 2 * kSharedStagingBytes <= hccl::kLiveFlagBytes);
  static_assert(kStateOffset + sizeof(ProtocolState) <= hccl::kFlagBufferBytes);

  uint64_t slot_bytes_;
};

}  // namespace aiv::kernels
