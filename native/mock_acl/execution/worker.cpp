#include "mock_acl/execution/worker.h"

#include <pthread.h>

#include "mock_acl/base/system.h"

namespace aiv::mock {
namespace {
constexpr std::chrono::milliseconds kPollInterval{2};
constexpr std::chrono::milliseconds kIdleExitDelay{500};
}  // namespace

void Worker::start() {
  if (running_.exchange(true)) return;
  // On failure, synchronizing still runs the tasks, and the next launch tries again.
  if (!start_background_thread([this] { run(); })) running_ = false;
}

void Worker::run() {
  pthread_setname_np(pthread_self(), "aclmock-worker");
  std::this_thread::sleep_for(kPollInterval);  // The launching thread is probably about to synchronize.
  Backoff backoff;
  Clock::time_point last_used = Clock::now();
  for (;;) {
    const Clock::time_point now = Clock::now();
    const Activity activity = progress_(now, kPollInterval);
    if (activity != Activity::Idle) last_used = now;
    if (now - last_used > kIdleExitDelay && try_to_exit()) return;

    if (activity == Activity::Blocked) {
      backoff.pause();
    } else {
      backoff.reset();
      if (activity != Activity::Advanced) std::this_thread::sleep_for(kPollInterval);
    }
  }
}

// A launch queues and then reads `running_`; the worker clears it and then reads the queues, under their
// locks. So either the worker sees the task, or the launch starts a new worker.
bool Worker::try_to_exit() {
  running_ = false;
  return !has_work_() || running_.exchange(true);
}

}  // namespace aiv::mock
