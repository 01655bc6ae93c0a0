// One rank's end of a group of ranks. Any thread may use it.
//
// Each directory includes only those listed above it:
//   types/   what a call is
//   peers/   the host memory through which ranks compare calls, detect lost peers and share a failure
//   device/  device memory and its exchange, and running one launch
//   calls/   a call's validation, its order among other calls, and the launches that make it up
#pragma once

#include "communicator/calls/call_queue.h"
#include "communicator/calls/composer.h"

namespace aiv {

class Communicator final : TaskRunner {
 public:
  // Returns when every rank is connected.
  Communicator(const std::string& home, int32_t device_index, std::shared_ptr<ControlBlock> control_block,
               GroupConfig config, const Settings& settings);

  const Topology& topology() const { return topology_; }
  Device& device() const { return *device_; }

  // The call must have passed validation, and have its output unless it exchanges its counts.
  // A call on NPU tensors may return once its kernel is queued, and `call.stream` waits for that kernel.
  void run(Call& call);

  // Queues an asynchronous call without blocking. If it returns false nothing is queued, and the caller must
  // `run` the call instead: the communicator is closed or broken, it or the call's stream is capturing, or
  // there is no thread or memory.
  bool try_submit(const std::shared_ptr<Task>& task) noexcept;

  // Throws the call's error. If its kernel is still running, makes `stream` (or else the call's) wait for it.
  void wait(Task& task, aclrtStream stream = nullptr);
  bool is_completed(const Task& task) const;

  // Rejects `call` on this rank and consumes its sequence number, so that peers cannot match their call
  // with this rank's next one. Returns `reason` with the rank and call number added.
  Error reject(const Call& call, const Error& reason);

  // A capture records the calls of the thread that began it. Other threads' calls wait until it ends.
  void begin_capture();
  std::unique_ptr<Graph> end_capture();
  bool is_capturing() const {
    return capturing_thread_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

  // Changes the timeout of this rank's waits, those in progress included, and of its later kernels.
  void set_timeout(double seconds);

  // Makes every call that still needs this rank fail with `reason`.
  void abort(std::string_view reason) noexcept;

  // Finishes the queued calls and frees the communicator's resources. With `at_exit` it does not wait for
  // peers to unmap its buffers, and aborts another thread's call instead of waiting for it. In a signal
  // handler that interrupts a call it only aborts, as that call still uses the buffers.
  void close(bool at_exit);

  struct State {
    bool closed = false;
    bool broken = false;
    std::optional<uint32_t> failure_origin;
  };
  State get_state() const;
  std::vector<CallRecord> get_history() const;

  // In the child of a fork, an inherited communicator may be neither used nor destroyed.
  bool is_inherited() const;
  void check_not_inherited() const;

 private:
  using ExecutionLock = CallQueue::ExecutionLock;

  // `close` needs only the communicator's lock, so it does not wait for other communicators' calls.
  struct CallLock {
    std::optional<ExecutionLock> device;
    ExecutionLock communicator;
  };

  template <typename Wait>
  auto abort_if_interrupted(Wait block);
  CallLock acquire_lock();
  CallLock acquire_lock_for_call(Operation operation);
  CallQueue& get_task_queue() { return device_queue_ ? *device_queue_ : queue_; }
  bool try_enqueue(const std::shared_ptr<Task>& task) noexcept;
  bool is_blocked_by_capture() const;
  void wait_for_capture(Operation operation);
  void execute(Call& call, Task* task);
  bool try_detach_kernel(Call& call, Task* task);
  void complete_kernel();
  void raise_task_error(const Task& task);
  template <typename Action>
  void report_failures(Action action, bool may_reject);
  void run_task(Task& task) override;
  void record_unawaited_error(Task& task, const Error& error);
  void mark_failure_raised();
  void check_open(Operation operation) const;
  Error add_context(const Error& error, const std::string& call) const;
  State get_state_locked() const;
  void disconnect(Clock::duration timeout);

  Device* device_ = nullptr;
  const uint32_t fork_generation_;
  const std::string error_prefix_;  // "rank 1 of 2".
  std::atomic<double> timeout_seconds_;
  void (*const check_signals_)();
  Topology topology_{};
  std::atomic<std::thread::id> capturing_thread_;

  // The pointers are null once it is closed. Using one needs the execution lock or the mutex; resetting one
  // needs both.
  mutable std::mutex mutex_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<Workspace> workspace_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Composer> composer_;

  // Guarded by the mutex.
  bool is_closing_ = false;
  State final_state_;
  std::vector<CallRecord> final_history_;
  bool is_failure_raised_ = false;     // The failure that broke the communicator has reached the user.
  uint64_t unawaited_failure_id_ = 0;  // Of that failure, if an asynchronous call met it first.

  CallQueue queue_;
  CallQueue* device_queue_ = nullptr;  // Holds the tasks instead, where kernels cannot address host memory.
};

// Frees the cached results, and the buffers of closed communicators. Returns the cache's size in bytes.
uint64_t trim_cache();

}  // namespace aiv
