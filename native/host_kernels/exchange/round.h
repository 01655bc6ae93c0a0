// One round of a collective: a message to and from every rank, copied to the output or reduced.
#pragma once

#include "host_kernels/exchange/flag_buffer_layout.h"
#include "host_kernels/invocation.h"
#include "support/error.h"

namespace aiv::kernels {

// A range of a user's buffer.
template <typename Byte>
struct Extent {
  Byte* data;
  uint64_t bytes;
  uint64_t heap_offset;  // mock::kNotShared unless peers can map it.
};
using Source = Extent<const std::byte>;
using Target = Extent<std::byte>;

// It lives in the kernel's scratch memory, of which it touches only what its number of ranks needs.
class Round {
 public:
  Round(const Invocation& invocation, mock::KernelCall& call);

  // Describe a round by calling this for every rank, this one included, and then `post`.
  void set_transfer(uint32_t peer, Source send, Target receive) {
    connections_[peer].send = send;
    connections_[peer].receive = receive;
  }

  struct Options {
    bool reduces = false;     // Every rank's message is reduced into one target, the same for each peer.
    bool replicates = false;  // Every peer is sent the same range.
    bool overwrites = false;  // The target is the range that is being sent.
    bool is_last = true;      // Otherwise the next round's headers signal the end of the remote accesses.
  };
  void post(Options options);

  // Transfers what it can without waiting.
  mock::Step advance(mock::KernelCall& call);

  // Makes sure that no peer writes the output once the kernel has failed.
  void cancel();

 private:
  // The state of this rank's transfers with one peer.
  struct PeerConnection {
    Source send;
    Target receive;
    uint64_t sent;  // Bytes that need no more work from this rank.
    uint64_t received;
    uint64_t readable;           // Bytes that are ready at `from`.
    const std::byte* from;       // For Protocol::CrossMemoryAttach, an address in the peer.
    std::byte* to;               // The peer's output, for Protocol::RemoteWrite.
    ControlMessage* write_slot;  // The slots of this step.
    ControlMessage* read_slot;
    uint32_t step;
    Protocol outgoing;
    Protocol incoming;
    bool offered;         // This rank offered a remote write.
    bool has_header;      // The peer's header has been read.
    bool awaits_message;  // The peer's control message of this step has not.
    bool must_request_staging;
    bool sent_final;
    bool ended;  // No more steps follow in this round.
  };

  uint32_t get_peer_at(uint32_t distance) const {
    const uint32_t peer = launch_.rank + distance;
    return peer < launch_.ranks ? peer : peer - launch_.ranks;
  }

  // Each function that transfers data returns whether it made progress.
  // round.cpp: the steps.
  ControlMessage& begin_step(uint32_t peer);
  void end_step(PeerConnection& connection, ControlMessage::Contents contents, uint32_t fingerprint);
  bool receive_control_message(uint32_t peer);
  bool post_next_step(uint32_t peer);
  template <typename... Parts>
  bool fail(const Parts&... parts) {
    if (!faulted_) call_->services->fault(call_, concat("rank ", launch_.rank, ": ", parts...).c_str());
    faulted_ = true;
    return false;
  }

  // message_headers.cpp: the protocol of each message.
  bool accepts_remote_write(const Target& receive) const;
  bool offers_remote_write(const Source& send) const;
  Protocol choose_protocol(const PeerConnection& connection) const;
  uint64_t get_remote_read_bytes(Protocol protocol, uint64_t bytes) const;
  bool is_complete_after_header(Protocol protocol, uint64_t unstaged) const;
  void post_header(uint32_t peer);
  void read_header(uint32_t peer);
  std::byte* map_peer_memory(uint32_t peer, uint64_t heap_offset, uint64_t bytes);

  // transfer.cpp: the data.
  uint64_t stage_chunk(PeerConnection& connection);
  bool write_to_peer(uint32_t peer);
  bool copy_from_peer(uint32_t peer);
  bool reduce_chunk();

  const Invocation& launch_;
  mock::KernelCall* call_;
  std::byte* const flags_;
  const FlagBufferLayout layout_;
  const uint32_t fingerprint_;
  uint64_t round_;
  uint64_t round_bytes_;  // All that this rank receives in the round.
  Options options_;
  bool faulted_ = false;
  PeerConnection connections_[hccl::kMaxSuperPodRanks];
  const std::byte* sources_[hccl::kMaxSuperPodRanks];
};

}  // namespace aiv::kernels
