// The host memory that the ranks of one communicator share on one host.
//
// Each rank writes only its own slot and headers, apart from the two words of ErrorState. Every word that
// publishes data is stored with release after the data and loaded with acquire before it, so the protocol
// holds on Arm too. Published data does not change while it may be read:
//  - Handshake messages, the abort reason and the failure are written once.
//  - Descriptors are double-buffered. A rank rewrites one two calls later, having acquired every peer's
//    header of the call in between, which a peer releases only after it has finished with the first.
//  - Rejections and the log are ring buffers that may be overwritten. A writer changes an entry's number and
//    then, after a release fence, the rest. A reader copies the rest and then, after an acquire, checks the
//    number. A peer's last call and wait status are read unchecked, as they serve only error messages.
// Returning arrays to the user after a failure follows the same pattern: see Coordinator::finish_step.
#pragma once

#include <atomic>

#include "communicator/peers/call_descriptor.h"
#include "communicator/peers/liveness.h"
#include "communicator/types/call.h"
#include "support/error.h"

namespace aiv {

// The part of a call's description that every peer reads. For up to three ranks it is one cache line.
struct DescriptorHeader {
  struct RowCounts {
    uint64_t sent;
    uint64_t expected;
  };

  std::atomic<uint32_t> sequence_number;  // Counts the descriptors that this rank has published.
  uint32_t launch_count;                  // The launches that this rank's longest message needs.
  uint64_t fingerprint;                   // Of the descriptor and the step.

  // By slot index; all_to_all_v only.
  RowCounts* get_row_counts() { return reinterpret_cast<RowCounts*>(this + 1); }
};

enum class Status : uint8_t { Running, Done, Rejected, Failed };

struct LogEntry {
  std::atomic<uint64_t> number;
  std::atomic<Operation> operation;
  std::atomic<Status> status;

  // Read only by the rank that owns the slot.
  std::atomic<uint32_t> launches;
  std::atomic<uint64_t> bytes;
  std::atomic<const Element*> element;
  std::atomic<const char*> kernel;
};

struct Failure {
  ErrorKind kind;
  hccl::Result code;
  uint32_t origin;  // The rank at fault, or the one that detected the failure.
  FixedString<4096> cause;
};

enum class RankState : uint32_t { NotJoined, Active, Aborted, Closed };

// A step is a call, or one of the two halves of a call that first exchanges its counts. Start-up is step 1.
struct RankSlot {
  static constexpr size_t kHandshakeRounds = 3;
  static constexpr size_t kMaxHandshakeBytes = 128;
  static constexpr size_t kLogLength = 64;

  struct StepDescriptor {
    uint64_t step;
    CallDescriptor call;
  };
  struct Rejection {
    std::atomic<uint64_t> step;
    FixedString<504> reason;
  };

  uint64_t process_token;     // Published by `state`.
  uint64_t liveness_file_id;  // See ControlBlock::finish_handshake_round.
  std::atomic<RankState> state;
  std::atomic<bool> imports_closed;  // The rank no longer maps any peer's device memory.
  std::atomic<uint32_t> handshake_count;
  std::atomic<uint64_t> call_count;
  std::atomic<uint64_t> step;
  std::atomic<uint64_t> finished_step;
  std::atomic<uint64_t> rejected_step;
  std::atomic<uint64_t> diagnosed_step;  // The step in which it found a mismatch across hosts.
  StepDescriptor descriptors[2];
  LogEntry log[kLogLength];

  char handshake_messages[kHandshakeRounds][kMaxHandshakeBytes];
  FixedString<512> abort_reason;
  Rejection rejections[8];
  Failure failure;

  // See WaitStatus.
  std::atomic<uint32_t> world_rank;  // Its rank in the job plus 1, or 0 if that is unknown.
  std::atomic<int64_t> blocked_in_expiry;
  FixedString<256> blocked_in;

  const LogEntry& get_last_call() const { return log[call_count % kLogLength]; }
};

struct ErrorState {
  std::atomic<uint32_t> reporter;     // The index of the slot that holds the first failure plus 1, or 0.
  std::atomic<uint64_t> failed_step;  // The earliest step that has failed on any rank, or 0.
};

class ControlBlock {
 public:
  // Takes ownership of `fd`, a memfd that `slot_count` ranks share. It is also their LivenessFile.
  ControlBlock(int fd, uint32_t local_index, uint32_t slot_count);
  ~ControlBlock();
  ControlBlock(const ControlBlock&) = delete;
  ControlBlock& operator=(const ControlBlock&) = delete;

  uint32_t local_index() const { return local_index_; }
  uint32_t slot_count() const { return slot_count_; }

  ErrorState& get_error_state() const { return *reinterpret_cast<ErrorState*>(memory_); }
  RankSlot& get_slot(uint32_t index) const {
    return *reinterpret_cast<RankSlot*>(get_region(index) + 2 * header_bytes_);
  }
  DescriptorHeader& get_header(uint32_t index, uint32_t sequence_number) const {
    return *reinterpret_cast<DescriptorHeader*>(get_region(index) + (sequence_number & 1) * header_bytes_);
  }

  // True once that peer's process has ended, reaped or not, whatever children it leaves.
  bool has_exited(uint32_t index) const;

  // Call it when all slots' messages of a handshake round have arrived. Over the three rounds the ranks
  // switch to an older LivenessFile, if all have the same one, so that no file stays open per communicator.
  void finish_handshake_round(uint32_t round);

 private:
  static constexpr size_t kAlignment = 128;  // Processors fetch cache lines in pairs.

  std::byte* get_region(uint32_t index) const { return memory_ + kAlignment + index * region_bytes_; }
  size_t get_total_bytes() const { return kAlignment + slot_count_ * region_bytes_; }

  std::shared_ptr<LivenessFile> file_;
  std::shared_ptr<LivenessFile> older_file_;
  bool uses_older_file_ = false;
  uint32_t local_index_;
  uint32_t slot_count_;
  size_t header_bytes_;
  size_t region_bytes_;
  std::byte* memory_;
};

}  // namespace aiv
