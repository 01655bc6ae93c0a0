// The copies and reductions themselves, one bounded chunk at a time.
#include <cstring>

#include "host_kernels/exchange/round.h"
#include "support/streaming_copy.h"

namespace aiv::kernels {
namespace {

void consume_bytes(auto& connection, uint64_t bytes) {
  connection.from += bytes;
  connection.readable -= bytes;
  connection.received += bytes;
}

// Copies a chunk of a message into a user's output.
void copy_to_output(std::byte* to, const std::byte* from, uint64_t bytes, uint64_t round_bytes) {
  if (round_bytes >= kMinNonTemporalBytes) return streaming_copy(to, from, bytes);
  std::memcpy(to, from, bytes);
}

}  // namespace

// Copies the next chunk after the control message being written, and returns its length.
uint64_t Round::stage_chunk(PeerConnection& connection) {
  const uint64_t bytes =
      std::min(connection.send.bytes - connection.sent, layout_.get_chunk_bytes(connection.send.bytes));
  std::memcpy(connection.write_slot->get_chunk(), connection.send.data + connection.sent, bytes);
  connection.sent += bytes;
  return bytes;
}

bool Round::write_to_peer(uint32_t peer) {
  PeerConnection& connection = connections_[peer];
  const uint64_t bytes = std::min(connection.send.bytes - connection.sent, kMaxCopyBytes);
  if (bytes == 0) return false;

  std::atomic<bool>& is_writing = FlagBufferLayout::get_state(flags_).is_writing[peer];
  is_writing.store(true);
  const bool is_enabled = !FlagBufferLayout::get_state(launch_.flags[peer].memory).cancelled.load();
  if (is_enabled) {
    copy_to_output(connection.to + connection.sent, connection.send.data + connection.sent, bytes,
                   round_bytes_);
    connection.sent += bytes;
  }
  is_writing.store(false, std::memory_order_release);
  return is_enabled;
}

bool Round::copy_from_peer(uint32_t peer) {
  PeerConnection& connection = connections_[peer];
  const uint64_t bytes = std::min(connection.readable, kMaxCopyBytes);
  if (bytes == 0) return false;

  std::byte* const to = connection.receive.data + connection.received;
  if (connection.incoming != Protocol::CrossMemoryAttach) {
    copy_to_output(to, connection.from, bytes, round_bytes_);
  } else if (!call_->services->read_peer(call_, launch_.flags[peer].address, to,
                                         reinterpret_cast<uint64_t>(connection.from), bytes)) {
    connection.incoming = Protocol::Staged;
    connection.readable = 0;
    return connection.must_request_staging = true;
  }
  consume_bytes(connection, bytes);
  return true;
}

bool Round::reduce_chunk() {
  const PeerConnection& own = connections_[launch_.rank];
  uint64_t bytes = kMaxCopyBytes;
  for (uint32_t peer = 0; peer < launch_.ranks; ++peer) {
    const PeerConnection& connection = connections_[peer];
    bytes = std::min(bytes, connection.readable);
    if (options_.overwrites && peer != launch_.rank) bytes = std::min(bytes, connection.sent - own.received);
    sources_[peer] = connection.from;
  }
  if (bytes == 0) return false;

  const uint64_t count = bytes >> std::countr_zero(element_bytes(launch_.kernel.type));
  reduction::reduce(own.receive.data + own.received, {sources_, launch_.ranks}, count, launch_.kernel.type,
                    launch_.op, launch_.order);
  for (uint32_t peer = 0; peer < launch_.ranks; ++peer) consume_bytes(connections_[peer], bytes);
  return true;
}

}  // namespace aiv::kernels
