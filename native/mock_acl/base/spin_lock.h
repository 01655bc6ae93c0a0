#pragma once

#include <atomic>

#include "support/backoff.h"

namespace aiv::mock {

// For rarely contended locks: one atomic operation, where a mutex needs two, and two function calls.
class SpinLock {
 public:
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }
  void unlock() { held_.store(false, std::memory_order_release); }

  void lock() {
    if (!try_lock()) [[unlikely]]
      wait();
  }

 private:
  [[gnu::noinline]] void wait() {
    for (Backoff backoff; held_.load(std::memory_order_relaxed) || !try_lock();) backoff.pause();
  }

  std::atomic<bool> held_{false};
};

}  // namespace aiv::mock
