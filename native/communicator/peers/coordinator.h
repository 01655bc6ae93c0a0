// Compares the ranks' calls. Within a host, it also detects lost peers and shares the first failure.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "communicator/peers/call_log.h"
#include "communicator/peers/wait_status.h"
#include "support/backoff.h"

namespace aiv {

// How often a wait checks signals, peers and its timeout.
inline constexpr std::chrono::milliseconds kCheckInterval{20};

struct GroupConfig {
  std::string name;
  uint32_t rank;
  uint32_t ranks;
  std::vector<uint32_t> host_ranks;  // The rank of each slot of the control block.
  double timeout_seconds;            // The initial value.
  void (*check_signals)();           // Throws if a signal handler does.

  // For start-up: gathers messages of equal length from all ranks. Set only if some ranks are on other hosts.
  std::function<std::vector<std::string>(const std::string&)> gather_across_hosts;
};

// Unless stated otherwise, its functions need the communicator's ExecutionLock.
class Coordinator {
 public:
  Coordinator(std::shared_ptr<ControlBlock> control_block, GroupConfig config);

  const GroupConfig& config() const { return config_; }
  bool spans_hosts() const { return block_->slot_count() != config_.ranks; }
  CallLog& log() { return log_; }
  const CallLog& log() const { return log_; }

  // One round of the start-up handshake. Returns every rank's `message`, by rank.
  template <typename Message>
  std::vector<Message> gather(const Message& message) {
    static_assert(sizeof(Message) <= RankSlot::kMaxHandshakeBytes && std::is_trivially_copyable_v<Message>);
    std::vector<Message> messages(config_.ranks);
    gather_bytes(&message, sizeof(Message), messages.data());
    return messages;
  }

  // Returns all ranks' messages, concatenated by rank. They have equal lengths, a multiple of 4 bytes.
  using Gather = std::function<std::string(std::string_view)>;
  void set_cross_host_gather(Gather gather) { cross_host_gather_ = std::move(gather); }

  // A step is begun, and then either rejected, or published, compared and finished.
  void begin_step(const Call& call);
  void mark_captured() { is_captured_ = true; }
  void reject(const std::string& reason);
  void publish();  // Idempotent, as is `compare`.
  void compare();  // Publishes, and waits until every rank's call is known to match.
  void finish_step();
  bool has_published() const { return progress_ != Progress::Begun; }

  // Before `publish`, the launches that this rank needs; after `compare`, the maximum over the ranks.
  uint32_t& launch_count() { return launch_count_; }

  // kCheckInterval, or the timeout if that is shorter.
  std::chrono::milliseconds get_check_interval() const;

  // Every wait calls it once per check interval. Throws on a signal, a peer's failure or the timeout.
  void check_async_errors();

  // Polls `is_ready`, and checks for errors meanwhile.
  template <typename Condition>
  void wait_until(Condition is_ready) {
    for (backoff_.reset(); !is_ready();) {
      if (backoff_.pause() && Clock::now() >= next_check_) check_async_errors();
    }
  }

  // Throws if a peer's call differs or was rejected, or if a peer is lost.
  void diagnose_failure();

  // Whether this step or an earlier one has failed on any rank.
  bool has_failed() const {
    const uint64_t failed_step = block_->get_error_state().failed_step.load(std::memory_order_acquire);
    return failed_step != 0 && failed_step <= step_;
  }
  bool has_failed_earlier() const { return has_failed() && block_->get_error_state().failed_step < step_; }

  // Breaks the communicator on all ranks. Only the first failure is kept.
  void report_failure(ErrorKind kind, hccl::Result code, std::string_view cause, uint32_t origin) noexcept;

  // These report a failure and throw the first, which may be another rank's.
  [[noreturn]] void fail(ErrorKind kind, hccl::Result code, const std::string& cause, uint32_t origin);
  [[noreturn]] void fail_timeout(const std::string& waiter);

  // Any thread may call these five.
  double timeout_seconds() const { return timeout_seconds_.load(std::memory_order_relaxed); }
  void set_timeout(double seconds) { timeout_seconds_ = seconds; }
  const Failure* get_failure() const;
  void abort(std::string_view reason) noexcept;
  bool has_aborted() const { return local_.state.load(std::memory_order_acquire) == RankState::Aborted; }

  void mark_closed() { local_.state.store(RankState::Closed, std::memory_order_release); }

  // Returns once no peer can still be using this rank's buffers for a call that this rank has finished.
  void wait_for_stragglers();

 private:
  enum class Progress : uint8_t { Begun, ComparingAcrossHosts, Published, Compared };

  void gather_bytes(const void* message, size_t bytes, void* messages);
  bool try_match(uint32_t index);
  [[noreturn]] void throw_failure() const;

  // cross_host.cpp
  void compare_across_hosts(const CallDescriptor& descriptor);

  // diagnosis.cpp. Peers are identified by slot index.
  [[noreturn]] void fail_mismatch(uint32_t index);
  [[noreturn]] void fail_rejected(uint32_t rejecting_index, uint32_t calling_index, uint64_t step);
  void check_departed_rank(uint32_t index);
  std::vector<uint32_t> find_awaited_slots(uint32_t index) const;
  std::string format_slots(const std::vector<uint32_t>& indices) const;
  std::string format_rank_state(uint32_t index) const;
  std::string format_rank_states() const;

  std::shared_ptr<ControlBlock> block_;
  GroupConfig config_;
  std::atomic<double> timeout_seconds_;
  RankSlot& local_;
  CallLog log_;
  WaitStatus wait_status_;
  Gather cross_host_gather_;
  const Call* call_ = nullptr;
  bool is_captured_ = false;
  uint64_t step_ = 1;
  uint32_t sequence_number_ = 0;
  uint32_t launch_count_ = 0;
  std::optional<uint64_t>
      descriptor_hashes_[2];  // Of the slot's two descriptors, so that a repeated call reuses its own.
  Progress progress_ = Progress::Begun;
  Backoff backoff_;
  Clock::time_point wait_start_{};
  Clock::time_point next_check_{};
  std::atomic_flag is_aborting_;
};

}  // namespace aiv
