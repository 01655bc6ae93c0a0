// An ordered queue of tasks, run by whichever thread waits for it.
//
// Two locks guard a stream. `submit_lock_` is held briefly, to queue or capture a task. `run_lock_` is held
// by the one thread that calls kernels: a synchronizing thread keeps it until its wait ends or
// `interrupters_` is raised, and any other thread for a few slices. A thread that needs both takes
// `run_lock_` first. A thread that runs one stream only ever try-locks another.
#pragma once

#include <span>

#include "mock_acl/base/spin_lock.h"
#include "mock_acl/execution/capture.h"
#include "mock_acl/execution/kernel_host.h"
#include "mock_acl/execution/task_queue.h"
#include "mock_acl/execution/worker.h"

namespace aiv::mock {

struct StreamOptions {
  bool is_default = false;
  bool fast_launch = false;
  uint32_t priority = 0;
};

inline constinit thread_local bool last_task_was_captured = false;

class Stream : public HandleTarget {
 public:
  static constexpr char kName[] = "stream";
  static constexpr int32_t kNoLimit = -1;

  // Attributes that can be set and read, and have no effect.
  std::atomic<uint32_t> overflow_check, user_tag, cache_op_info, priority;

  void open(Context& context, const StreamOptions& options);
  void close();  // Waits for queued work.

  Context& context() const { return *context_.load(std::memory_order_relaxed); }
  bool is_default() const { return context().default_stream == this; }

  // Queues or captures the task that `fill` describes. Waits while the queue is full. Returns the task's
  // sequence number for run_until(), or 0 if it was captured.
  template <typename Fill>
  [[gnu::always_inline]] uint64_t submit(Fill fill) {
    if (queue_.pending() >= kMaxPendingTasks) [[unlikely]]
      wait_for_capacity();
    uint64_t sequence_number;
    {
      const std::lock_guard lock(submit_lock_);
      require_open();
      last_task_was_captured = capturing();
      if (last_task_was_captured) [[unlikely]] {
        capture_task(fill);
        return 0;
      }
      sequence_number = push_task(fill);
    }
    worker_.notify();
    return sequence_number;
  }

  // Queues all the tasks as one submission. Returns the last one's sequence number.
  uint64_t replay(std::span<const Task> tasks);

  // Runs the queue until the task with `sequence_number` has ended. Returns false on timeout.
  bool run_until(uint64_t sequence_number, int32_t timeout_ms);

  // Runs the tasks queued so far and throws their failure, if any. Returns false on timeout.
  bool synchronize(int32_t timeout_ms);

  // Runs one slice without waiting. Returns whether the queue is empty.
  bool poll();

  // Runs a few slices of the stream that is to complete `record`, unless another thread runs it. Returns
  // whether anything advanced.
  static bool advance_record(const EventRecord& record);

  void abort();
  bool is_busy();
  void release_stale_mappings();

  // Stops the stream between two slices while the result is held. Adds the allocations that peers may be
  // accessing on behalf of its running kernel to `shared_addresses`.
  std::unique_lock<SpinLock> pause(std::set<uint64_t>& shared_addresses);

  // For the worker: runs one slice if no thread has waited for this stream during the last `idle_threshold`.
  using Activity = Worker::Activity;
  Activity progress_if_idle(Clock::time_point now, Clock::duration idle_threshold);

  bool capturing() const { return capturing_.load(std::memory_order_relaxed); }

  void require_not_capturing() const {
    if (capturing()) [[unlikely]]
      throw_acl_error(ACL_ERROR_RT_STREAM_CAPTURED, "the stream is capturing a graph");
  }

  // Lets `use` read, begin or end the capture.
  template <typename Use>
  void with_capture(Use use) {
    const std::lock_guard lock(submit_lock_);
    use(capture_);
    capturing_ = capture_ != nullptr;
  }

  std::shared_ptr<Capture> get_capture() {
    const std::lock_guard lock(submit_lock_);
    return capture_;
  }

 private:
  static constexpr uint64_t kMaxPendingTasks = 2013;

  class Deadline;

  static Worker& get_worker();

  void require_open() const {
    if (!open_) [[unlikely]]
      throw_acl_error(ACL_ERROR_RT_INVALID_HANDLE, "the stream has been destroyed");
  }

  void wait_for_capacity();
  void capture_task(const std::function<void(Task&)>& fill);

  // Needs `submit_lock_`.
  template <typename Fill>
  [[gnu::always_inline]] uint64_t push_task(Fill fill) {
    queue_.push([&](Task& task) {
      fill(task);
      if (limits_cores_) [[unlikely]]
        task.submission_index = ++context().submission_count;
    });
    return queue_.submitted();
  }

  // Runs slices while `condition` holds for the first task, until one does not end its task. Does nothing if
  // another thread runs this stream. Returns whether anything advanced.
  template <typename Condition>
  bool try_run_while(Condition condition);

  void count_waiter();
  std::unique_lock<SpinLock> interrupt();
  [[noreturn]] void throw_failure();

  // These need `run_lock_`.
  void drive(uint64_t sequence_number, Deadline& deadline);
  Step advance();
  Step begin(Task& task);
  Step run_without_kernel(Task& task);
  Step acquire_cores(const Task& task);
  Step run_one_slice();
  void enforce_timeout(Clock::time_point now);
  void cancel_kernel();
  void finish_task();
  void record_failure(AclFailure failure);

  std::atomic<Context*> context_{nullptr};
  Worker& worker_ = get_worker();
  const bool limits_cores_ = hardware().strict;
  TaskQueue queue_;
  std::atomic<uint32_t> waits_{0};  // Changes whenever a thread is seen waiting.
  std::atomic<uint32_t> aborts_{0};
  std::atomic<uint32_t> interrupters_{0};
  std::atomic<bool> failed_{false};
  std::atomic<bool> capturing_{false};

  SpinLock submit_lock_;
  bool open_ = false;
  std::shared_ptr<Capture> capture_;
  AclFailure failure_;

  SpinLock run_lock_;
  bool kernel_started_ = false;
  uint32_t held_cores_ = 0;
  Clock::time_point kernel_seen_at_{};  // When the clock was first read during this kernel.
  Backoff backoff_;
  KernelHost host_;

  // Used only by the worker. A separate cache line avoids false sharing with the members above.
  struct alignas(64) {
    uint32_t waits = 0;
    uint64_t submitted = 0;
    Clock::time_point waited_at{};
  } seen_;
};

Stream& create_stream(Context& context, const StreamOptions& options);
bool destroy_stream(aclrtStream handle);
bool is_any_stream_busy();
void release_stale_mappings();

inline void validate_timeout(int32_t timeout_ms) {
  if (timeout_ms == 0 || timeout_ms < Stream::kNoLimit) [[unlikely]]
    throw_acl_error(kBadValue, "timeout must be positive or -1, not ", timeout_ms);
}

// A null handle means the current context's default stream.
inline Stream& get_stream(aclrtStream handle) {
  return handle ? table<Stream>().at(handle) : *current_context().default_stream;
}

// The same, for calls that only take a stream of the current context.
inline Stream& get_own_stream(aclrtStream handle) {
  Stream& stream = get_stream(handle);
  if (&stream.context() != &current_context()) [[unlikely]]
    throw_acl_error(ACL_ERROR_RT_STREAM_CONTEXT, "the stream belongs to device ", stream.context().device,
                    ", which is not this thread's current device");
  return stream;
}

}  // namespace aiv::mock
