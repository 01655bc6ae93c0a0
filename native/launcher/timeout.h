// HCCL's rule for a kernel's timeout, in 64 bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "support/error.h"

namespace aiv {

inline constexpr uint32_t kMaxTimeoutUs = 1'091'000'000;
inline constexpr uint64_t kMaxTimeoutSteps = 254;

// `query_step_us()` gives the step of the device's timer. It is called only if the result depends on it.
template <typename Query>
uint32_t compute_timeout_us(int32_t seconds, Query query_step_us) {
  if (seconds < 0) throw_bad_value("a kernel's timeout cannot be negative, but it is ", seconds, " s");
  uint64_t timeout_us = static_cast<uint64_t>(seconds) * 1'000'000;
  if (seconds == 0 || timeout_us > std::numeric_limits<uint32_t>::max()) return kMaxTimeoutUs;
  if (const uint64_t step = std::min<uint64_t>(query_step_us(), kMaxTimeoutUs); step != 0) {
    timeout_us = std::clamp(timeout_us, step, kMaxTimeoutSteps * step);
  }
  return static_cast<uint32_t>(std::min<uint64_t>(timeout_us, kMaxTimeoutUs));
}

}  // namespace aiv
