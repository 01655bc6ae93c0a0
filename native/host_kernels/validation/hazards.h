// Launches that HCCL's own rules allow, but on which its kernels hang or corrupt memory.
//
// Each check follows the arithmetic of the device kernel, and shares no code with the planner.
#pragma once

#include "host_kernels/validation/algorithm.h"

namespace aiv::kernels {
namespace hazards {

inline constexpr uint64_t kSliceAlignment = 32;

struct Passes {
  uint64_t count;
  uint64_t last_bytes;
};

inline Passes split_into_passes(uint64_t bytes, uint64_t pass_bytes) {
  if (bytes <= pass_bytes) return {1, bytes};
  const uint64_t count = ceil_div(bytes, pass_bytes);
  return {count, bytes - (count - 1) * pass_bytes};
}

inline void check_broadcast(const Invocation& launch, const Settings& settings, const Extents& bytes) {
  const Passes passes = split_into_passes(bytes.share, round_down(settings.buffer_bytes, kSliceAlignment));
  const uint64_t copying_blocks = launch.ranks == 2 ? 2 : launch.ranks - 1;
  if (passes.count > 1 && passes.last_bytes <= (copying_blocks - 1) * kOnCoreBytes) {
    reject("len is ", launch.count, " and bufferSize is ", settings.buffer_bytes, ", so the last pass has ",
           passes.last_bytes, " bytes, which leaves one of ", copying_blocks,
           " blocks without a chunk; that block overwrites its previous acknowledgement");
  }
}

inline void check_looping_all_reduce(const Invocation& launch, const Settings& settings,
                                     const Extents& bytes) {
  const uint64_t usable_bytes = std::min(settings.buffer_bytes, 200 * MiB);
  const Passes passes =
      split_into_passes(bytes.share, round_down(usable_bytes, launch.ranks * kSliceAlignment));
  const uint64_t slice_bytes = round_up(ceil_div(passes.last_bytes, launch.ranks), kSliceAlignment);
  if (passes.count > 1 && ceil_div(passes.last_bytes, slice_bytes) < launch.ranks) {
    reject("len is ", launch.count, " and bufferSize is ", settings.buffer_bytes, ", so the last pass has ",
           passes.last_bytes, " bytes, which leaves one of ", launch.ranks,
           " ranks an empty slice; that rank corrupts an accumulator of the previous pass");
  }
}

// The elements that all_reduce_cn gives each rank in a full pass.
inline uint64_t get_cross_node_slice_count(const Invocation& launch, const Settings& settings) {
  const uint64_t ranks = launch.ranks;
  if (!settings.deterministic) {
    return round_down(settings.buffer_bytes / ranks, kSliceAlignment) / settings.element_bytes;
  }
  const uint64_t capacity = settings.buffer_bytes / settings.element_bytes;
  return (capacity - std::min(capacity, (ranks + 1) * (ranks + 1))) / 2 / ranks;
}

inline void check_cross_node(const Invocation& launch, const Settings& settings, const Extents& bytes) {
  using enum hccl::Command;
  const hccl::Command command = launch.kernel.command;
  if (command == AllReduce && get_cross_node_slice_count(launch, settings) == 0) {
    reject("bufferSize is ", settings.buffer_bytes, ", with which the pass size for rankSize ", launch.ranks,
           " and deterministic ", settings.deterministic, " is 0 elements, and the kernel divides by it");
  }
  if (command == AllGather && settings.op_base && bytes.share > settings.buffer_bytes &&
      settings.blocks < launch.ranks) {
    reject("len is ", launch.count, " and bufferSize is ", settings.buffer_bytes,
           ", which takes several passes; between them the kernel waits for rankSize ", launch.ranks,
           " blocks, but step is ", settings.step);
  }
  if (command != Broadcast) return;
  if (bytes.share > settings.buffer_bytes && settings.buffer_bytes / kOnCoreBytes < launch.ranks - 1) {
    reject("len is ", launch.count, " and bufferSize is ", settings.buffer_bytes,
           ", but a pass for rankSize ", launch.ranks, " has at least ", (launch.ranks - 1) * kOnCoreBytes,
           " bytes and overruns the buffer");
  }
  if (launch.tag == 1 && settings.blocks % 2 == 1 && settings.blocks < launch.ranks - 1) {
    reject("numBlocks is ", settings.blocks, " and rankSize is ", launch.ranks,
           ", but the barrier at tag 1 needs an even numBlocks or one per peer");
  }
}

// The defects of the releases with 102 kernels.
inline void check_release_defects(const Invocation& launch, const Settings& settings, const Extents& bytes) {
  using enum hccl::Command;
  const ReleaseTraits& release = launch.kernel.release;
  const hccl::Command command = launch.kernel.command;
  if (command == Broadcast || (command == ReduceScatterV && bytes.share <= kOnCoreBytes)) {
    reject("for ", bytes.share,
           " bytes, this release's kernel has no pipeline barrier between copy and flag");
  }
  if (!release.is_before_9_1 || settings.device != hccl::DeviceType::Ascend910_93) return;
  if (settings.deterministic && release.has_8_5_structs) {
    reject("deterministic is 1, but this release's deterministic 910_93 kernels lack pipeline barriers");
  }
  if (settings.deterministic && settings.blocks < launch.ranks) {
    reject("deterministic is 1, but with numBlocks ", settings.blocks, " below rankSize ", launch.ranks,
           " this release's kernel reduces in another order");
  }
  if (!settings.op_base) return;
  if (command == ReduceScatter && !settings.cross_node && bytes.share > MiB && bytes.share <= 2 * MiB) {
    reject("len is ", launch.count, " (", bytes.share,
           " bytes), for which some builds of this release expect DATA and others CCL");
  }
  if (settings.cross_node && (command == AllGather || command == ReduceScatter) &&
      settings.blocks > launch.ranks && bytes.input > settings.buffer_bytes) {
    reject("len is ", launch.count, " and bufferSize is ", settings.buffer_bytes,
           ", which takes several passes; on this release numBlocks ", settings.blocks, " above rankSize ",
           launch.ranks, " race in the last one");
  }
}

}  // namespace hazards

// `check_device_limits` must have passed, so that no pass size is zero here.
inline void check_hazards(const Invocation& launch, const Settings& settings, const Extents& bytes,
                          Staging staging) {
  using enum hccl::Command;
  if (launch.kernel.release.has_102_kernels) [[unlikely]]
    hazards::check_release_defects(launch, settings, bytes);
  if (settings.cross_node) return hazards::check_cross_node(launch, settings, bytes);
  if (staging != Staging::Ccl) return;
  const hccl::Command command = launch.kernel.command;
  if (command == ReduceScatter && settings.deterministic) {
    reject("deterministic is 1, len is ", launch.count, " and rankSize is ", launch.ranks, " (", bytes.input,
           " bytes of input), but above 8 MiB this kernel overwrites its own progress flags");
  }
  if (command == Broadcast && launch.ranks > 1) hazards::check_broadcast(launch, settings, bytes);
  if (command == AllReduce && !settings.deterministic)
    hazards::check_looping_all_reduce(launch, settings, bytes);
}

// The bytes of each rank's data buffer that a device accesses. all_reduce_cn gives the remainder of the last
// pass to the last rank, whose slice can then end after bufferSize.
inline uint64_t get_accessed_buffer_bytes(const Invocation& launch, const Settings& settings) {
  if (!settings.cross_node || launch.kernel.command != hccl::Command::AllReduce || settings.deterministic) {
    return settings.buffer_bytes;
  }
  const uint64_t ranks = launch.ranks, slice_count = hazards::get_cross_node_slice_count(launch, settings);
  const uint64_t last_count = launch.count % (slice_count * ranks);
  const uint64_t end_count = (ranks - 1) * slice_count + last_count / ranks + last_count % ranks;
  return std::max(settings.buffer_bytes, end_count * settings.element_bytes);
}

}  // namespace aiv::kernels
