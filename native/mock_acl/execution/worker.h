// The thread that advances work which nobody awaits.
#pragma once

#include <atomic>

#include "support/backoff.h"

namespace aiv::mock {

// While streams are in use it polls them, so a launch need not wake it. It exits once they have been idle for
// a while, and the next launch starts another.
class Worker {
 public:
  // In ascending order of how soon the worker polls again.
  enum class Activity { Idle, InUse, Blocked, Advanced };
  using Progress = Activity (*)(Clock::time_point now, Clock::duration idle_threshold);

  Worker(Progress progress, bool (*has_work)()) : progress_(progress), has_work_(has_work) {}

  // Call it after queuing work.
  void notify() {
    if (!running_.load()) [[unlikely]]
      start();
  }

 private:
  void start();
  void run();
  bool try_to_exit();

  const Progress progress_;
  bool (*const has_work_)();
  std::atomic<bool> running_{false};
};

}  // namespace aiv::mock
