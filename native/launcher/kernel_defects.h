// Conditions under which HCCL's kernels hang or corrupt memory, although HCCL would launch them.
// docs/launcher.md describes each. A kernel loops over its buffer in passes; sizes are in bytes.
#pragma once

#include <algorithm>

#include "support/units.h"

namespace aiv::defects {

inline constexpr uint64_t kOnChipBytes = 190 * KiB;  // The size of a core's on-chip buffer.
inline constexpr uint64_t kAlignmentBytes = 32;

constexpr uint64_t get_last_pass_bytes(uint64_t bytes, uint64_t pass_bytes) {
  return (bytes - 1) % pass_bytes + 1;
}

// With 2 or 3 blocks per peer, reduce_scatter_cn leaves its tag in flag slots into which a later
// all_reduce_cn or broadcast_cn accumulates from zero.
constexpr bool overwrites_accumulator_slots(uint32_t blocks, uint32_t ranks) {
  return blocks == 2 * ranks || blocks == 3 * ranks;
}

// A broadcast block that has no chunk in the last pass overwrites its acknowledgement of the previous pass.
constexpr bool has_idle_broadcast_block(uint64_t bytes, uint64_t buffer_bytes, uint32_t ranks) {
  const uint64_t pass_bytes = round_down(buffer_bytes, kAlignmentBytes);
  return bytes > pass_bytes &&
         ceil_div(get_last_pass_bytes(bytes, pass_bytes), kOnChipBytes) < std::max(ranks - 1, 2u);
}

// In a looping all_reduce, a rank whose last slice is empty corrupts an accumulator of the previous pass.
// Returns `buffer_bytes`, or the largest smaller pass size with which no slice is empty.
constexpr uint64_t choose_all_reduce_buffer_bytes(uint64_t bytes, uint64_t buffer_bytes, uint32_t ranks) {
  const uint64_t unit = kAlignmentBytes * ranks;
  const auto has_empty_slice = [&](uint64_t pass_bytes) {
    const uint64_t last_bytes = get_last_pass_bytes(bytes, pass_bytes);
    return bytes > pass_bytes && (ranks - 1) * kAlignmentBytes * ceil_div(last_bytes, unit) >= last_bytes;
  };
  uint64_t pass_bytes = round_down(std::min(buffer_bytes, 200 * MiB), unit);
  if (!has_empty_slice(pass_bytes)) return buffer_bytes;
  while (has_empty_slice(pass_bytes)) pass_bytes -= unit;
  return pass_bytes;
}

// broadcast_cn never makes a pass smaller than one on-chip buffer for each receiver.
constexpr bool overruns_broadcast_buffer(uint64_t bytes, uint64_t buffer_bytes, uint32_t ranks) {
  return std::min(bytes, (ranks - 1) * kOnChipBytes) > buffer_bytes;
}

// Below this buffer size all_reduce_cn computes a pass size of zero, and divides by it.
constexpr uint64_t get_min_cross_node_all_reduce_bytes(uint64_t ranks, uint64_t element_size,
                                                       bool deterministic) {
  return deterministic ? ((ranks + 1) * (ranks + 1) + 2 * ranks) * element_size : kAlignmentBytes * ranks;
}

}  // namespace aiv::defects
