#include "host_kernels/exchange/round.h"

#include <utility>

#include "support/backoff.h"
#include "support/hash.h"

namespace aiv::kernels {
namespace {

uint32_t compute_fingerprint(const Invocation& launch) {
  const auto word = [](auto high, auto low) {
    return static_cast<uint64_t>(high) << 32 | static_cast<uint32_t>(low);
  };
  return static_cast<uint32_t>(hash_of(word(launch.kernel.command, launch.kernel.type),
                                       word(launch.op, launch.order), word(launch.root, launch.tag),
                                       launch.count, launch.shared_settings + launch.ranks));
}

}  // namespace

Round::Round(const Invocation& invocation, mock::KernelCall& call)
    : launch_(invocation),
      call_(&call),
      flags_(invocation.flags[invocation.rank].memory),
      layout_(invocation.ranks),
      fingerprint_(compute_fingerprint(invocation)) {}

void Round::post(Options options) {
  options_ = options;
  round_ = ++FlagBufferLayout::get_state(flags_).round_count;
  for (uint32_t distance = 1; distance < launch_.ranks; ++distance) post_header(get_peer_at(distance));
  round_bytes_ = 0;
  for (uint32_t peer = 0; peer < launch_.ranks; ++peer) round_bytes_ += connections_[peer].receive.bytes;

  PeerConnection& own = connections_[launch_.rank];
  own.incoming = Protocol::RemoteRead;
  own.from = own.send.data;
  own.received = 0;
  own.readable = !options.reduces && own.send.data == own.receive.data ? 0 : own.receive.bytes;
  if (own.send.bytes != own.receive.bytes) {
    fail("it sends ", own.send.bytes, " bytes to itself but expects ", own.receive.bytes);
  }
}

// Returns the control message to fill.
ControlMessage& Round::begin_step(uint32_t peer) {
  PeerConnection& connection = connections_[peer];
  connection.step = ++FlagBufferLayout::get_state(flags_).step_counts[peer];
  connection.write_slot = &layout_.get_slot(flags_, peer);
  connection.read_slot = &layout_.get_slot(launch_.flags[peer].memory, launch_.rank);
  if (connection.step % 2 == 0) std::swap(connection.write_slot, connection.read_slot);
  return *connection.write_slot;
}

void Round::end_step(PeerConnection& connection, ControlMessage::Contents contents, uint32_t fingerprint) {
  connection.write_slot->fingerprint = fingerprint;
  connection.write_slot->contents = contents;
  connection.write_slot->sequence_number.store(connection.step, std::memory_order_release);
  connection.awaits_message = true;
}

bool Round::receive_control_message(uint32_t peer) {
  PeerConnection& connection = connections_[peer];
  ControlMessage& message = *connection.read_slot;
  if (message.sequence_number.load(std::memory_order_acquire) != connection.step) return false;
  if (message.fingerprint != (connection.has_header ? ~fingerprint_ : fingerprint_)) {
    return fail("rank ", peer,
                " launched another kernel, or this one with another tag, count, root, op or setting");
  }
  connection.awaits_message = false;
  if (connection.has_header) {
    const ControlMessage::Contents contents = message.contents;
    if (contents.bytes != 0) {
      connection.from = message.get_chunk();
      connection.readable =
          std::min<uint64_t>(contents.bytes, connection.receive.bytes - connection.received);
    }
    if (contents.requests_staging) {
      connection.outgoing = Protocol::Staged;
      connection.sent = std::min(message.source, connection.send.bytes);
    }
    connection.ended = connection.sent_final && contents.is_final;
  } else {
    read_header(peer);
  }
  return !faulted_;
}

// Performs the next step, if the slot is free and either rank has something to send.
bool Round::post_next_step(uint32_t peer) {
  PeerConnection& connection = connections_[peer];
  const bool receives_chunks = connection.incoming == Protocol::Staged;
  const bool is_slot_taken = connection.incoming <= Protocol::Staged && connection.readable != 0;
  const bool has_chunk = connection.outgoing == Protocol::Staged && connection.sent != connection.send.bytes;
  const auto is_finished = [&] {
    return connection.readable == 0 && connection.sent == connection.send.bytes &&
           !connection.must_request_staging;
  };
  if (is_slot_taken) return false;
  if (!has_chunk && !is_finished() && !(receives_chunks && connection.received != connection.receive.bytes))
    return false;

  begin_step(peer).source = connection.received;
  ControlMessage::Contents contents{};
  contents.bytes = has_chunk ? stage_chunk(connection) : 0;
  contents.is_final = connection.sent_final = is_finished();
  contents.requests_staging = std::exchange(connection.must_request_staging, false);
  end_step(connection, contents, ~fingerprint_);
  return true;
}

mock::Step Round::advance(mock::KernelCall& call) {
  call_ = &call;
  if (faulted_) return mock::Step::Faulted;
  const PeerConnection& own = connections_[launch_.rank];
  // The local copy fills the time in which the headers are in flight, and later any other wait.
  bool made_progress = !options_.reduces && own.received == 0 && copy_from_peer(launch_.rank);
  bool done = true;

  for (uint32_t distance = 1; distance < launch_.ranks; ++distance) {
    const uint32_t peer = get_peer_at(distance);
    const PeerConnection& connection = connections_[peer];
    if (connection.awaits_message) made_progress |= receive_control_message(peer);
    if (faulted_) return mock::Step::Faulted;
    if (connection.outgoing == Protocol::RemoteWrite) made_progress |= write_to_peer(peer);
    if (!options_.reduces) made_progress |= copy_from_peer(peer);
    if (!connection.awaits_message && !connection.ended) made_progress |= post_next_step(peer);
    done &= connection.ended && connection.sent == connection.send.bytes &&
            (options_.reduces || connection.readable == 0);
  }

  if (options_.reduces) {
    made_progress |= reduce_chunk();
  } else if (!made_progress) {
    made_progress = copy_from_peer(launch_.rank);
  }
  if (done && own.readable == 0) return mock::Step::Done;
  return made_progress ? mock::Step::Advanced : mock::Step::Blocked;
}

void Round::cancel() {
  FlagBufferLayout::get_state(flags_).cancelled.store(1);
  // A peer that is stopped or dead in mid-copy never clears its flag, so this wait has a timeout.
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(100);
  Backoff backoff;
  for (uint32_t distance = 1; distance < launch_.ranks; ++distance) {
    const ProtocolState& peer = FlagBufferLayout::get_state(launch_.flags[get_peer_at(distance)].memory);
    while (peer.is_writing[launch_.rank].load() && Clock::now() < deadline) backoff.pause();
  }
}

}  // namespace aiv::kernels
