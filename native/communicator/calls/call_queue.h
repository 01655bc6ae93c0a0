// Runs calls one at a time, in the order made, whichever threads make them.
//
// Waking a thread costs more than a small collective, so the thread that waits for an asynchronous call runs
// it, and those before it. The worker thread runs only calls that have been queued for a whole poll interval.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "communicator/calls/unawaited_errors.h"
#include "communicator/device/side_stream.h"
#include "communicator/types/call.h"

namespace aiv {

struct Task;

class TaskRunner {
 public:
  // Stores any failure in `task.error`. Throws only if the calling thread was interrupted.
  virtual void run_task(Task& task) = 0;

 protected:
  ~TaskRunner() = default;
  bool has_unfinished_tasks() const { return unfinished_count_.load(std::memory_order_acquire) != 0; }

 private:
  friend class CallQueue;
  std::atomic<size_t> unfinished_count_ = 0;  // The tasks that a queue still references.
};

// An asynchronous call, or the wait for a kernel whose call has returned.
struct Task {
  explicit Task(Call& queued_call) : call(queued_call) {}

  Call& call;
  TaskRunner* runner = nullptr;
  std::optional<Event> ready;             // Recorded on the call's stream when it was submitted.
  std::shared_ptr<PendingKernel> kernel;  // If set, the task only waits for this kernel.

  // These are set before `done`.
  std::exception_ptr error;
  UnawaitedError unawaited_error;
  std::shared_ptr<Task> completion;  // The task that waits for this call's kernel, if it is still running.
  std::atomic<bool> done = false;
};

class CallQueue {
 public:
  explicit CallQueue(void (*check_signals)()) : check_signals_(check_signals) {}
  ~CallQueue() { stop_worker(); }

  // Returns the queue that orders the calls of all communicators of a device. It is never destroyed.
  static CallQueue& get_for_device(const Device& device, void (*check_signals)());

  // While it is held, every earlier call has ended and no other thread starts one.
  class ExecutionLock {
   public:
    explicit ExecutionLock(CallQueue& queue) : queue_(&queue) {
      if (!queue.try_lock()) queue.lock_unless(nullptr);
      if (queue.queued_count_.load(std::memory_order_acquire) != 0) queue.run_tasks_or_unlock(nullptr);
    }
    ExecutionLock(ExecutionLock&& other) noexcept : queue_(std::exchange(other.queue_, nullptr)) {}
    ~ExecutionLock() {
      if (queue_) queue_->unlock();
    }

   private:
    CallQueue* queue_;
  };

  // Throws, with nothing queued, if there is no memory or the worker thread cannot start.
  // A task that waits for a kernel goes to the front.
  void submit(const std::shared_ptr<Task>& task);

  // Runs tasks, or waits while another thread does, until the condition holds. A queued task must fulfil it.
  using Condition = std::function<bool()>;
  void run_until(const Condition& is_done);

  // True in a signal handler or callback that runs during a call.
  bool is_locked_by_this_thread() const {
    return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }
  bool is_locked_by_another_user_thread() const;

  // Whether this thread is the worker of any queue.
  static bool is_worker_thread();

  void stop_worker();

 private:
  bool try_lock() {
    std::thread::id no_owner;
    return owner_.compare_exchange_strong(no_owner, std::this_thread::get_id(), std::memory_order_acquire);
  }
  void unlock() { owner_.store({}, std::memory_order_release); }
  bool lock_unless(const Condition& is_done);
  void run_tasks_or_unlock(const Condition& is_done);
  void run_worker();

  void (*const check_signals_)();
  std::atomic<std::thread::id> owner_;
  std::atomic<size_t> queued_count_ = 0;

  mutable std::mutex mutex_;  // Guards what follows, and is never held during a call.
  std::deque<std::shared_ptr<Task>> tasks_;
  uint64_t submitted_count_ = 0;
  bool is_parked_ = false;
  bool is_stopping_ = false;
  std::condition_variable wake_;
  std::thread worker_;
};

}  // namespace aiv
