// The error messages for mismatches, lost peers and timeouts. Every rank raises the same text.
#include <algorithm>

#include "communicator/peers/call_fields.h"
#include "communicator/peers/coordinator.h"

namespace aiv {
namespace {

constexpr size_t kMaxListedRanks = 8;
constexpr size_t kMaxStateLines = 32;

std::string format_ranks(const std::vector<uint32_t>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t index = 0; index < ranks.size(); ++index) {
    if (index == kMaxListedRanks) return concat(text, " and ", ranks.size() - index, " more");
    text += concat(index == 0 ? "" : ", ", ranks[index]);
  }
  return text;
}

}  // namespace

void Coordinator::fail_mismatch(uint32_t index) {
  const uint32_t local_index = block_->local_index();
  const RankSlot::StepDescriptor& local = local_.descriptors[sequence_number_ & 1];
  const RankSlot::StepDescriptor& remote = block_->get_slot(index).descriptors[sequence_number_ & 1];
  if (remote.step > local.step) fail_rejected(index, local_index, local.step);
  if (remote.step < local.step) fail_rejected(local_index, index, remote.step);

  const uint32_t rank = config_.rank, peer = config_.host_ranks[index];
  std::string cause;
  if (local.call.get_fingerprint() != remote.call.get_fingerprint()) {
    cause = explain_mismatch(call_->operation, local.call, rank, remote.call, peer);
  } else {
    const auto rows = block_->get_header(index, sequence_number_).get_row_counts()[local_index];
    cause = rows.sent != call_->recv_counts[peer]
                ? format_count_mismatch(peer, rows.sent, rank, call_->recv_counts[peer])
                : format_count_mismatch(rank, call_->send_counts[peer], peer, rows.expected);
    cause += kCountMismatchAdvice;
  }
  fail(ErrorKind::Mismatch, hccl::Result::Para, cause + format_rank_states(), rank);
}

void Coordinator::fail_rejected(uint32_t rejecting_index, uint32_t calling_index, uint64_t step) {
  const RankSlot& slot = block_->get_slot(rejecting_index);
  const RankSlot::Rejection& rejection = slot.rejections[step % std::size(slot.rejections)];
  std::string reason = rejection.reason.get();
  std::atomic_thread_fence(std::memory_order_acquire);
  if (rejection.step != step) reason = "this call and many after it";
  const uint32_t rank = config_.host_ranks[rejecting_index];
  fail(ErrorKind::Mismatch, hccl::Result::Para,
       concat("rank ", rank, " rejected ", reason, ". Rank ", config_.host_ranks[calling_index],
              " made the call, so the ranks' call sequences differ. Correct the arguments on rank ", rank,
              ".", format_rank_states()),
       rank);
}

// For a rank that has aborted, closed or exited. That is no failure if it had finished this step.
void Coordinator::check_departed_rank(uint32_t index) {
  const RankSlot& peer = block_->get_slot(index);
  if (peer.finished_step.load(std::memory_order_acquire) >= step_) return;
  const uint32_t rank = config_.host_ranks[index];
  const std::string reason = peer.state == RankState::Active ? "" : peer.abort_reason.get();
  std::string event = "has died or exited. Its own output or exit status tells why";
  if (!reason.empty() || peer.state == RankState::Aborted) {
    event = "aborted: " + reason;
  } else if (peer.state == RankState::Closed) {
    event = "closed the communicator or exited. Every rank must make the same calls before it closes";
  }
  fail(ErrorKind::PeerLost, hccl::Result::Remote,
       concat("rank ", rank, " ", event, ".", format_rank_states()), rank);
}

void Coordinator::fail_timeout(const std::string& waiter) {
  const std::vector<uint32_t> awaited = find_awaited_slots(block_->local_index());
  std::string cause = waiter + (spans_hosts() ? " for a rank on another host" : " for its kernel");
  if (!awaited.empty()) {
    cause = concat(waiter, " for ", format_slots(awaited),
                   awaited.size() == 1 ? ", which " : concat("; rank ", config_.host_ranks[awaited[0]], " "),
                   format_last_call(block_->get_slot(awaited[0])), " on communicator '", config_.name, "'");
  }
  fail(ErrorKind::Timeout, hccl::Result::Timeout,
       cause + ". Check that every rank makes the same calls in the same order, or raise timeout=." +
           format_rank_states(),
       config_.rank);
}

// Returns the slots that have not reached that slot's step or, if all have and no rank is on another host,
// those that have not finished it.
std::vector<uint32_t> Coordinator::find_awaited_slots(uint32_t index) const {
  const uint64_t step = block_->get_slot(index).step;
  const uint32_t handshake_count = block_->get_slot(index).handshake_count;
  std::vector<uint32_t> absent, unfinished;
  for (uint32_t other = 0; other < block_->slot_count(); ++other) {
    const RankSlot& peer = block_->get_slot(other);
    if (other == index || peer.finished_step >= step) continue;
    (peer.step < step || peer.handshake_count < handshake_count ? absent : unfinished).push_back(other);
  }
  return absent.empty() && !spans_hosts() ? unfinished : absent;
}

// Adds the world ranks where they differ from the communicator's, as users identify processes by those.
std::string Coordinator::format_slots(const std::vector<uint32_t>& indices) const {
  std::vector<uint32_t> ranks, world_ranks;
  for (const uint32_t index : indices) {
    ranks.push_back(config_.host_ranks[index]);
    if (const uint32_t known = block_->get_slot(index).world_rank) world_ranks.push_back(known - 1);
  }
  if (world_ranks == ranks || world_ranks.size() != ranks.size()) return format_ranks(ranks);
  return concat(format_ranks(ranks), " (", kWorldName, " ", format_ranks(world_ranks), ")");
}

std::string Coordinator::format_rank_state(uint32_t index) const {
  const RankSlot& peer = block_->get_slot(index);
  std::string text = format_last_call(peer);
  if (text.starts_with("is ")) text.erase(0, 3);  // The line may name several ranks.
  if (peer.state == RankState::Aborted) return text + ", then aborted";
  if (peer.state == RankState::Closed || block_->has_exited(index)) return text + ", then closed or exited";
  if (peer.get_last_call().status == Status::Running) {
    const std::vector<uint32_t> awaited = find_awaited_slots(index);
    return awaited.empty() ? text : text + ", waiting for " + format_slots(awaited);
  }
  const std::string blocked_in = index == block_->local_index() ? "" : WaitStatus::read(peer);
  return blocked_in.empty() ? text : text + "; blocked in " + blocked_in;
}

// One line for each set of ranks with the same state.
std::string Coordinator::format_rank_states() const {
  std::vector<std::pair<std::string, std::vector<uint32_t>>> groups;
  for (uint32_t index = 0; index < block_->slot_count(); ++index) {
    const std::string state = format_rank_state(index);
    auto group = std::ranges::find(groups, state, [](const auto& entry) { return entry.first; });
    if (group == groups.end()) group = groups.insert(group, {state, {}});
    group->second.push_back(index);
  }
  std::string text = "\nRank states:";
  groups.resize(std::min(groups.size(), kMaxStateLines));
  for (const auto& [state, indices] : groups) text += concat("\n  ", format_slots(indices), ": ", state);
  return text;
}

}  // namespace aiv
