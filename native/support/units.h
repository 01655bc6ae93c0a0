#pragma once

#include <cstdint>

#include "hccl/types.h"

namespace aiv {

inline constexpr uint64_t KiB = 1 << 10;
inline constexpr uint64_t MiB = 1 << 20;
inline constexpr uint64_t GiB = 1 << 30;

constexpr uint64_t ceil_div(uint64_t value, uint64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr uint64_t round_up(uint64_t value, uint64_t unit) { return ceil_div(value, unit) * unit; }
constexpr uint64_t round_down(uint64_t value, uint64_t unit) { return value / unit * unit; }

constexpr uint64_t element_bytes(hccl::DataType type) {
  return hccl::kElementBytes[static_cast<uint32_t>(type)];
}

}  // namespace aiv
