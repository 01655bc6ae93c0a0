// A round's first step, in which two ranks negotiate the protocol of each of their two messages.
#include <cstring>

#include "host_kernels/exchange/round.h"

namespace aiv::kernels {

bool Round::accepts_remote_write(const Target& receive) const {
  return !options_.reduces && receive.bytes >= kMinRemoteAccessBytes &&
         receive.heap_offset != mock::kNotShared;
}

// An offer delays the message by one step, which slows a short message unless the peer accepts. Ranks mostly
// run the same code, so this rank's own output predicts whether the peer will.
bool Round::offers_remote_write(const Source& send) const {
  if (options_.reduces || send.bytes < kMinRemoteAccessBytes) return false;
  return launch_.output_heap_offset != mock::kNotShared || send.bytes >= kMinAlwaysOfferedBytes;
}

Protocol Round::choose_protocol(const PeerConnection& connection) const {
  const Source& send = connection.send;
  if (send.bytes <= kMaxInlineBytes && !accepts_remote_write(connection.receive)) return Protocol::Inline;
  if (!options_.overwrites && send.heap_offset != mock::kNotShared && send.bytes >= kMinRemoteAccessBytes) {
    return Protocol::RemoteRead;
  }
  if (options_.replicates && launch_.ranks > 2 && !connection.offered &&
      send.bytes >= kMinSharedStagingBytes && send.bytes <= FlagBufferLayout::kSharedStagingBytes) {
    return Protocol::SharedStaging;
  }
  return !options_.reduces && send.bytes >= kMinCrossMemoryAttachBytes ? Protocol::CrossMemoryAttach
                                                                       : Protocol::Staged;
}

// The bytes that the receiver reads itself although the sender can write the output. A remote write is
// faster: a reader leaves the input's lines in its own cache, and the user's next write must invalidate each.
uint64_t Round::get_remote_read_bytes(Protocol protocol, uint64_t bytes) const {
  // A broadcast's root would do all the copying, so there it does one rank's share.
  const bool is_split = protocol == Protocol::RemoteRead &&
                        launch_.kernel.command == hccl::Command::Broadcast &&
                        (launch_.ranks > 2 || bytes >= kMinSplitBroadcastBytes);
  return is_split ? round_down(bytes - bytes / launch_.ranks, kCacheLineBytes) : 0;
}

// Whether a message needs no further step. Its sender and receiver compute the same result.
bool Round::is_complete_after_header(Protocol protocol, uint64_t unstaged) const {
  switch (protocol) {
    case Protocol::Staged:
      return unstaged == 0;
    case Protocol::RemoteRead:
    case Protocol::RemoteWrite:
      return !options_.is_last;
    default:
      return protocol != Protocol::CrossMemoryAttach;
  }
}

void Round::post_header(uint32_t peer) {
  PeerConnection& connection = connections_[peer];
  ControlMessage& header = begin_step(peer);
  connection.offered = offers_remote_write(connection.send);
  connection.outgoing = choose_protocol(connection);
  connection.sent = connection.outgoing == Protocol::Staged ? 0 : connection.send.bytes;
  connection.received = connection.readable = 0;
  connection.has_header = connection.must_request_staging = connection.ended = false;

  if (connection.outgoing == Protocol::Inline) {
    if (connection.send.bytes != 0)
      std::memcpy(header.get_inline_data(), connection.send.data, connection.send.bytes);
  } else {
    if (connection.outgoing == Protocol::Staged && !connection.offered && connection.send.bytes != 0)
      stage_chunk(connection);
    if (connection.outgoing == Protocol::SharedStaging && peer == get_peer_at(1)) {
      std::memcpy(FlagBufferLayout::get_shared_staging(flags_, round_), connection.send.data,
                  connection.send.bytes);
    }
    header.source = connection.outgoing == Protocol::RemoteRead
                        ? connection.send.heap_offset
                        : reinterpret_cast<uint64_t>(connection.send.data);
    header.remote_write_offset = connection.receive.heap_offset;
    header.remote_write_bytes = connection.receive.bytes;
  }
  ControlMessage::Contents contents{};
  contents.bytes = connection.send.bytes;
  contents.protocol = static_cast<uint8_t>(connection.outgoing);
  contents.offers_remote_write = connection.offered;
  contents.has_remote_write_target = accepts_remote_write(connection.receive);
  end_step(connection, contents, fingerprint_);
}

void Round::read_header(uint32_t peer) {
  PeerConnection& connection = connections_[peer];
  ControlMessage& header = *connection.read_slot;
  const ControlMessage::Contents contents = header.contents;
  const uint64_t bytes = contents.bytes;
  if (bytes != connection.receive.bytes) {
    fail("rank ", peer, " sends ", bytes, " bytes where ", connection.receive.bytes, " are expected");
    return;
  }
  connection.has_header = true;
  connection.incoming = static_cast<Protocol>(contents.protocol);
  connection.readable = bytes;
  if (contents.offers_remote_write && accepts_remote_write(connection.receive)) {
    connection.readable = get_remote_read_bytes(connection.incoming, bytes);
    connection.incoming = Protocol::RemoteWrite;
  }
  switch (connection.incoming) {
    case Protocol::Inline:
      connection.from = header.get_inline_data();
      break;
    case Protocol::Staged:
      connection.from = header.get_chunk();
      connection.readable = contents.offers_remote_write ? 0 : layout_.get_chunk_bytes(bytes);
      break;
    case Protocol::SharedStaging:
      connection.from = FlagBufferLayout::get_shared_staging(launch_.flags[peer].memory, round_);
      break;
    case Protocol::CrossMemoryAttach:
      connection.from = reinterpret_cast<const std::byte*>(header.source);
      break;
    default:
      if (connection.readable != 0)
        connection.from = map_peer_memory(peer, header.source, connection.readable);
  }

  if (connection.offered && contents.has_remote_write_target) {
    if (header.remote_write_bytes != connection.send.bytes) {
      fail("rank ", peer, " does not expect the ", connection.send.bytes, " bytes sent to it");
      return;
    }
    connection.sent = get_remote_read_bytes(connection.outgoing, connection.send.bytes);
    connection.outgoing = Protocol::RemoteWrite;
    connection.to = map_peer_memory(peer, header.remote_write_offset, connection.send.bytes);
  }
  connection.ended = is_complete_after_header(connection.outgoing, connection.send.bytes - connection.sent) &&
                     is_complete_after_header(connection.incoming, bytes - connection.readable);
}

std::byte* Round::map_peer_memory(uint32_t peer, uint64_t heap_offset, uint64_t bytes) {
  std::byte* const memory = call_->services->reach(call_, launch_.flags[peer].address, heap_offset, bytes);
  if (!memory) fail("cannot map the device memory of rank ", peer);
  return memory;
}

}  // namespace aiv::kernels
