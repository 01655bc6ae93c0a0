// Rejects a launch that would hang on a device because of what earlier launches left in its FLAG buffer.
#pragma once

#include "host_kernels/exchange/flag_buffer_layout.h"
#include "host_kernels/validation/decode.h"

namespace aiv::kernels {
namespace history {

// With k blocks per peer, reduce_scatter_cn leaves its tag in the 512-byte slots 2k to 3k - 1, and
// all_reduce_cn accumulates into slots 5 and 6 from zero, and broadcast_cn into slot 5.
inline void check_accumulator_slots(const Invocation& launch, const Settings& settings,
                                    FlagHistory& history) {
  if (launch.kernel.args_type != hccl::ArgsType::Simple || settings.deterministic) return;
  const hccl::Command command = launch.kernel.command;
  if (command == hccl::Command::ReduceScatter) {
    const uint32_t blocks_per_peer = settings.blocks / settings.step;
    history.nonzero_slots |= ((1u << blocks_per_peer) - 1) << 2 * blocks_per_peer;
  }
  const uint32_t accumulator_slots = command == hccl::Command::AllReduce   ? 1 << 5 | 1 << 6
                                     : command == hccl::Command::Broadcast ? 1 << 5
                                                                           : 0;
  if (history.nonzero_slots & accumulator_slots) {
    reject("tag is ", launch.tag,
           ", but since tag 1 a reduce_scatter_cn with numBlocks / step of 2 or 3 has ",
           "left its tag in a FLAG slot that this kernel needs to be zero");
  }
}

// A sequence is complete if the flags were zeroed between its first and its last barrier.
inline void record_sync(const Invocation& launch, FlagHistory& history) {
  const int32_t last_tag = launch.kernel.release.sync_launch_count;
  if (launch.tag > last_tag) reject("tag is ", launch.tag, ", but the sync kernel takes 1 to ", last_tag);
  std::byte& marker = FlagBufferLayout::get_uncleared_marker(launch.flags[launch.rank].memory);
  if (launch.tag == 1) {
    marker = std::byte{1};
    history.is_in_sync_sequence = true;
  } else if (launch.tag == last_tag) {
    if (history.is_in_sync_sequence && marker == std::byte{0}) history = {};
    history.is_in_sync_sequence = false;
  }
}

}  // namespace history

// Also records the launch, so it must be the last check.
inline void check_flag_history(const Invocation& launch, const Settings& settings) {
  FlagHistory& history = FlagBufferLayout::get_state(launch.flags[launch.rank].memory).history;
  const ReleaseTraits& release = launch.kernel.release;
  if (launch.kernel.is_sync()) [[unlikely]]
    return history::record_sync(launch, history);
  const bool kernel_clears =
      release.sync_launch_count == 0 || (settings.cross_node && !release.has_cross_node_sync);
  if (launch.tag == 1 && kernel_clears) history = {};
  if (release.sync_launch_count != 0 && launch.tag <= history.last_tag) {
    reject("tag is ", launch.tag, " after tag ", history.last_tag,
           " on this FLAG buffer, with no complete sync sequence between them, so the kernel would read "
           "stale flags");
  }
  history::check_accumulator_slots(launch, settings, history);
  history.last_tag = launch.tag;
  history.is_in_sync_sequence = false;
}

}  // namespace aiv::kernels
