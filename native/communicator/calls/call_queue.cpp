#include "communicator/calls/call_queue.h"

#include <signal.h>

#include <map>

#include "communicator/peers/coordinator.h"
#include "support/per_process.h"

namespace aiv {
namespace {

constexpr std::chrono::microseconds kPollInterval{250};
constexpr unsigned kMaxIdlePolls = 64;
constexpr std::chrono::milliseconds kMaxParkedTime{200};  // Then the worker exits, until the next task.

thread_local bool is_worker = false;

struct DeviceQueues {
  std::mutex mutex;
  std::map<const Device*, CallQueue> by_device;
};

}  // namespace

CallQueue& CallQueue::get_for_device(const Device& device, void (*check_signals)()) {
  DeviceQueues& queues = per_process<DeviceQueues>();
  const std::lock_guard lock(queues.mutex);
  return queues.by_device.try_emplace(&device, check_signals).first->second;
}

// Returns whether this thread now holds the lock.
bool CallQueue::lock_unless(const Condition& is_done) {
  if (is_locked_by_this_thread()) {
    throw_runtime(hccl::Result::Unavail,
                  "this thread is already in a call; a signal handler or callback cannot make another");
  }
  Backoff backoff;
  for (Clock::time_point next_check{}; !(is_done && is_done());) {
    if (try_lock()) return true;
    if (backoff.pause() && Clock::now() >= next_check) {
      next_check = Clock::now() + kCheckInterval;
      check_signals_();
    }
  }
  return false;
}

// Runs tasks until `is_done`, or all of them. If this thread is interrupted, it unlocks and throws.
void CallQueue::run_tasks_or_unlock(const Condition& is_done) {
  while (!(is_done && is_done())) {
    std::shared_ptr<Task> task;
    {
      const std::lock_guard lock(mutex_);
      if (tasks_.empty()) return;
      task = std::move(tasks_.front());
      tasks_.pop_front();
      queued_count_.store(tasks_.size(), std::memory_order_relaxed);
    }
    std::exception_ptr interruption;
    TaskRunner& runner = *task->runner;
    try {
      runner.run_task(*task);
    } catch (const std::exception&) {
      interruption = std::current_exception();
      if (!task->error) task->error = interruption;
    }
    task->done.store(true, std::memory_order_release);
    task.reset();  // It may need Python, which can finalise once the runner is closed.
    --runner.unfinished_count_;
    if (interruption) {
      unlock();
      std::rethrow_exception(interruption);
    }
  }
}

void CallQueue::submit(const std::shared_ptr<Task>& task) {
  const std::lock_guard lock(mutex_);
  if (!worker_.joinable() && !is_stopping_) worker_ = std::thread([this] { run_worker(); });
  task->kernel ? tasks_.push_front(task) : tasks_.push_back(task);
  ++task->runner->unfinished_count_;
  queued_count_.store(tasks_.size(), std::memory_order_release);
  ++submitted_count_;
  if (is_parked_) wake_.notify_one();
}

void CallQueue::run_until(const Condition& is_done) {
  if (is_done() || !(try_lock() || lock_unless(is_done))) return;
  run_tasks_or_unlock(is_done);
  unlock();
}

bool CallQueue::is_locked_by_another_user_thread() const {
  const std::lock_guard lock(mutex_);
  const std::thread::id owner = owner_;
  return owner != std::thread::id{} && owner != std::this_thread::get_id() && owner != worker_.get_id();
}

bool CallQueue::is_worker_thread() { return is_worker; }

void CallQueue::run_worker() {
  is_worker = true;
  sigset_t all_signals;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_BLOCK, &all_signals, nullptr);

  std::unique_lock lock(mutex_);
  for (unsigned idle_polls = 0; !is_stopping_;) {
    const uint64_t previous_count = submitted_count_;
    is_parked_ = idle_polls >= kMaxIdlePolls && tasks_.empty();
    if (is_parked_) {
      wake_.wait_for(lock, kMaxParkedTime);
      is_parked_ = false;
      if (submitted_count_ == previous_count && !is_stopping_) return worker_.detach();
    } else {
      wake_.wait_for(lock, kPollInterval);
    }
    idle_polls = submitted_count_ == previous_count ? idle_polls + 1 : 0;
    const bool has_old_task = tasks_.size() > submitted_count_ - previous_count;
    if (!has_old_task || !try_lock()) continue;

    lock.unlock();
    try {
      run_tasks_or_unlock(nullptr);
      unlock();
    } catch (const std::exception&) {
      // The task holds the error.
    }
    lock.lock();
  }
}

void CallQueue::stop_worker() {
  std::thread worker;
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
    worker = std::move(worker_);
  }
  wake_.notify_one();
  if (worker.joinable()) worker.join();
}

}  // namespace aiv
