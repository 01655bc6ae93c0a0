#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace aiv {

using Clock = std::chrono::steady_clock;

inline double count_seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Paces a loop that polls memory shared with another process: it spins, then yields, then sleeps.
//
// Nobody wakes a sleeper, so writers need neither a fence nor a system call. A sleep lasts a small fraction
// of the wait so far, which bounds the time lost to that fraction.
class Backoff {
 public:
  // Waits briefly. Returns false if it only spun, so that the caller need not read the clock.
  bool pause() {
    if (spin_count_ < kMaxSpinCount && !is_oversubscribed_) {
      ++spin_count_;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
      return false;
    }
    yield_or_sleep();
    return true;
  }

  // Call it when the awaited work has advanced.
  void reset() {
    spin_count_ = 0;
    wait_start_ = {};
  }

 private:
  static constexpr unsigned kMaxSpinCount = 256;
  static constexpr std::chrono::nanoseconds kMaxUncontendedYield{1200};  // A longer yield ran another thread.
  static constexpr std::chrono::milliseconds kYieldPeriod{2};
  static constexpr std::chrono::milliseconds kMaxSleep{2};

  void yield_or_sleep() {
    const Clock::time_point now = Clock::now();
    if (wait_start_ == Clock::time_point{}) wait_start_ = now;
    if (now - wait_start_ < kYieldPeriod) {
      sched_yield();
      is_oversubscribed_ = Clock::now() - now > kMaxUncontendedYield;
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>((now - wait_start_) / 32, kMaxSleep));
    }
  }

  unsigned spin_count_ = 0;
  Clock::time_point wait_start_{};
  // Threads outnumber cores, so spinning would only delay the peer. reset() keeps it.
  bool is_oversubscribed_ = false;
};

}  // namespace aiv
