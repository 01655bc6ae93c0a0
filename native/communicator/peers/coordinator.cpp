#include "communicator/peers/coordinator.h"

#include <cstring>

#include "communicator/peers/call_fields.h"
#include "support/prefetch.h"

namespace aiv {

Coordinator::Coordinator(std::shared_ptr<ControlBlock> control_block, GroupConfig config)
    : block_(std::move(control_block)),
      config_(std::move(config)),
      timeout_seconds_(config_.timeout_seconds),
      local_(block_->get_slot(block_->local_index())),
      log_(local_),
      wait_status_(local_, config_.name, config_.rank) {
  local_.step.store(step_, std::memory_order_release);
}

void Coordinator::gather_bytes(const void* message, size_t bytes, void* messages) {
  const uint32_t round = local_.handshake_count.load(std::memory_order_relaxed);
  std::memcpy(local_.handshake_messages[round], message, bytes);
  local_.handshake_count.store(round + 1, std::memory_order_release);

  char* const by_rank = static_cast<char*>(messages);
  for (uint32_t index = 0; index < block_->slot_count(); ++index) {
    const RankSlot& peer = block_->get_slot(index);
    wait_until([&] { return peer.handshake_count.load(std::memory_order_acquire) > round; });
    std::memcpy(by_rank + config_.host_ranks[index] * bytes, peer.handshake_messages[round], bytes);
  }
  block_->finish_handshake_round(round);
  if (!config_.gather_across_hosts) return;
  const std::vector<std::string> all =
      config_.gather_across_hosts({static_cast<const char*>(message), bytes});
  for (uint32_t rank = 0; rank < config_.ranks; ++rank) all.at(rank).copy(by_rank + rank * bytes, bytes);
}

void Coordinator::begin_step(const Call& call) {
  call_ = &call;
  is_captured_ = false;
  progress_ = Progress::Begun;
  launch_count_ = 1;
  wait_start_ = {};
  local_.step.store(++step_, std::memory_order_release);
  if (has_aborted()) check_departed_rank(block_->local_index());
  if (has_failed()) throw_failure();
}

// A rejected step publishes no descriptor, so on one host a rank can reject any number of calls without
// waiting. Across hosts it waits for the peers' calls, as they can learn of the rejection in no other way.
void Coordinator::reject(const std::string& reason) {
  if (cross_host_gather_) {
    CallDescriptor descriptor{};
    descriptor.set_rejection(reason);
    try {
      compare_across_hosts(descriptor);
    } catch (const Error& error) {  // This call raises the rejection, and the next one this failure.
      report_failure(error.kind(), error.code(), error.what(), config_.rank);
    }
  }
  RankSlot::Rejection& rejection = local_.rejections[step_ % std::size(local_.rejections)];
  rejection.step = 0;
  std::atomic_thread_fence(std::memory_order_release);
  rejection.reason.set(format_call(log_.operation(), log_.number()) + ": " + reason);
  rejection.step = step_;
  log_.close(Status::Rejected);
  local_.rejected_step.store(step_, std::memory_order_release);
}

void Coordinator::publish() {
  if (has_published()) return;
  const uint32_t parity = (sequence_number_ + 1) & 1;
  RankSlot::StepDescriptor& descriptor = local_.descriptors[parity];
  descriptor.step = step_;
  if (const uint64_t hash = hash_call_fields(*call_, is_captured_); hash != descriptor_hashes_[parity]) {
    describe_call(*call_, is_captured_, config_.ranks, descriptor.call);
    descriptor_hashes_[parity] = hash;
  }
  if (cross_host_gather_) [[unlikely]]
    compare_across_hosts(descriptor.call);

  progress_ = Progress::Published;
  DescriptorHeader& header = block_->get_header(block_->local_index(), ++sequence_number_);
  if (has_pairwise_counts(*call_)) {
    for (uint32_t index = 0; index < block_->slot_count(); ++index) {
      const uint32_t rank = config_.host_ranks[index];
      header.get_row_counts()[index] = {call_->send_counts[rank], call_->recv_counts[rank]};
    }
  }
  header.launch_count = launch_count_;
  header.fingerprint = mix(descriptor.call.get_fingerprint(), step_);
  header.sequence_number.store(sequence_number_, std::memory_order_release);
}

// Returns false if that peer has not published its call yet. Throws if it has, and the call differs.
bool Coordinator::try_match(uint32_t index) {
  DescriptorHeader& remote = block_->get_header(index, sequence_number_);
  if (remote.sequence_number.load(std::memory_order_acquire) != sequence_number_) return false;
  if (remote.fingerprint != block_->get_header(block_->local_index(), sequence_number_).fingerprint) {
    fail_mismatch(index);
  }
  if (has_pairwise_counts(*call_)) {
    const uint32_t rank = config_.host_ranks[index];
    const DescriptorHeader::RowCounts rows = remote.get_row_counts()[block_->local_index()];
    if (rows.sent != call_->recv_counts[rank] || rows.expected != call_->send_counts[rank])
      fail_mismatch(index);
  }
  launch_count_ = std::max(launch_count_, remote.launch_count);
  return true;
}

void Coordinator::compare() {
  if (progress_ == Progress::Compared) return;
  publish();
  for (uint32_t index = 0; index < block_->slot_count(); ++index) {
    if (index != block_->local_index()) wait_until([&] { return try_match(index); });
  }
  progress_ = Progress::Compared;
  prefetch_for_writing(&block_->get_header(block_->local_index(), sequence_number_ + 1));
}

void Coordinator::finish_step() {
  // A rank that fails reports it before it returns its arrays to the user. If our kernel read one of them
  // after that, the fence guarantees that we see the failure, and so never return what was read.
  std::atomic_thread_fence(std::memory_order_acquire);
  if (has_failed()) throw_failure();
  local_.finished_step.store(step_, std::memory_order_release);
  wait_status_.clear();
}

std::chrono::milliseconds Coordinator::get_check_interval() const {
  const double milliseconds = std::clamp(timeout_seconds() * 1e3, 1.0, double{kCheckInterval.count()});
  return std::chrono::milliseconds(static_cast<int64_t>(milliseconds));
}

void Coordinator::check_async_errors() {
  const Clock::time_point now = Clock::now();
  next_check_ = now + get_check_interval();
  if (wait_start_ == Clock::time_point{}) wait_start_ = now;
  config_.check_signals();
  diagnose_failure();
  if (now - wait_start_ >= kCheckInterval) {
    wait_status_.publish(
        concat("communicator '", config_.name, "', ", format_rank_state(block_->local_index())));
  }
  if (const double timeout = timeout_seconds(); count_seconds_since(wait_start_) >= timeout) {
    fail_timeout(concat("rank ", config_.rank, " waited ", timeout, " s"));
  }
}

void Coordinator::diagnose_failure() {
  if (has_failed()) throw_failure();
  const uint32_t local_index = block_->local_index();
  const auto check_call = [&](uint32_t index) {
    if (progress_ != Progress::Published || index == local_index) return;
    // Loaded first: a later step's rejection follows this step's descriptor, if there is one.
    const uint64_t rejected_step = block_->get_slot(index).rejected_step.load(std::memory_order_acquire);
    if (!try_match(index) && rejected_step >= step_) fail_rejected(index, local_index, step_);
  };
  for (uint32_t index = 0; index < block_->slot_count(); ++index) check_call(index);
  for (uint32_t index = 0; index < block_->slot_count(); ++index) {
    const RankState state = block_->get_slot(index).state.load(std::memory_order_acquire);
    if (state <= RankState::Active && !block_->has_exited(index)) continue;
    check_call(index);  // It may have rejected the call just before it departed.
    check_departed_rank(index);
  }
}

void Coordinator::report_failure(ErrorKind kind, hccl::Result code, std::string_view cause,
                                 uint32_t origin) noexcept {
  ErrorState& state = block_->get_error_state();
  if (state.reporter == 0) {
    local_.failure.kind = kind;
    local_.failure.code = code;
    local_.failure.origin = origin;
    local_.failure.cause.set(cause);
    uint32_t no_reporter = 0;
    state.reporter.compare_exchange_strong(no_reporter, block_->local_index() + 1);
  }
  uint64_t failed_step = state.failed_step;
  while ((failed_step == 0 || failed_step > step_) &&
         !state.failed_step.compare_exchange_weak(failed_step, step_)) {
  }
  std::atomic_thread_fence(std::memory_order_release);  // Pairs with the fence in finish_step.
  log_.close(Status::Failed);
}

void Coordinator::fail(ErrorKind kind, hccl::Result code, const std::string& cause, uint32_t origin) {
  report_failure(kind, code, cause, origin);
  throw_failure();
}

const Failure* Coordinator::get_failure() const {
  const uint32_t reporter = block_->get_error_state().reporter.load(std::memory_order_acquire);
  return reporter == 0 ? nullptr : &block_->get_slot(reporter - 1).failure;
}

void Coordinator::throw_failure() const {
  const Failure& first = *get_failure();
  throw Error(first.kind, first.code, first.cause.get());
}

void Coordinator::abort(std::string_view reason) noexcept {
  if (is_aborting_.test_and_set()) return;
  local_.abort_reason.set(reason);
  RankState active = RankState::Active;
  local_.state.compare_exchange_strong(active, RankState::Aborted);
}

void Coordinator::wait_for_stragglers() {
  const uint64_t finished_step = local_.finished_step;
  const Clock::time_point start = Clock::now();
  Backoff backoff;
  for (uint32_t index = 0; index < block_->slot_count(); ++index) {
    while (block_->get_slot(index).finished_step < finished_step && !get_failure() && !has_aborted()) {
      if (!backoff.pause()) continue;
      if (block_->has_exited(index)) break;
      if (count_seconds_since(start) > timeout_seconds()) return;
      config_.check_signals();
    }
  }
}

}  // namespace aiv
