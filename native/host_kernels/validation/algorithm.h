// The algorithm that a device kernel selects from its arguments, and the buffer and block count that it
// assumes.
//
// This is written from the kernels' side and shares nothing with the planner, so that each checks the other.
#pragma once

#include "host_kernels/validation/extents.h"

namespace aiv::kernels {

// What a core stages on chip at once, and the half of it that a looping kernel moves per step.
inline constexpr uint64_t kOnCoreBytes = 190 * KiB;
inline constexpr uint64_t kBatchBytes = kOnCoreBytes / 2;

// What buffersIn must point to.
enum class Staging { Data, Ccl, Input, Scratch, None };

// Which block counts below the full one an algorithm also supports.
enum class BlockCountRule {
  Exact,
  OnePerRank,
  WholeGroups,          // Any multiple of rankSize.
  WholeGroupsOrShared,  // Those, or fewer than rankSize, each handling several peers.
  Pairs,                // Any even number.
  Any,
};

struct Algorithm {
  Staging staging;
  uint32_t blocks;
  BlockCountRule block_count_rule = BlockCountRule::Exact;
};

namespace selection {

using enum Staging;

inline Algorithm select_grouped(Staging staging, uint32_t ranks) {
  return {staging, (ranks <= 12 ? 4 : 3) * ranks, BlockCountRule::WholeGroups};
}

inline Algorithm select_cross_node(const Invocation& launch, const Settings& settings, uint64_t share) {
  using enum hccl::Command;
  const hccl::Command command = launch.kernel.command;
  const uint32_t ranks = launch.ranks;
  if (command == Broadcast) {
    return {settings.op_base ? Ccl : Scratch, std::min(ranks - 1, hccl::kMaxBlocks), BlockCountRule::Any};
  }
  if (command == AllReduce || settings.deterministic) {
    return {settings.op_base ? Ccl : Scratch, std::min(ranks, hccl::kMaxBlocks), BlockCountRule::Pairs};
  }
  const Staging staging = settings.op_base ? Ccl : Input;
  if (command == AllToAll || command == AllToAllV) {
    return {staging, std::min(ranks + ranks % 2, hccl::kMaxBlocks), BlockCountRule::Pairs};
  }
  const uint32_t groups = ranks > 24 || share < 28 * KiB    ? 1
                          : ranks > 16 || share < 112 * KiB ? 2
                          : ranks > 12                      ? 3
                                                            : 4;
  return {staging, std::min(groups * ranks, hccl::kMaxBlocks), BlockCountRule::WholeGroupsOrShared};
}

inline Algorithm select_deterministic(uint32_t ranks, const Settings& settings, uint64_t input_bytes) {
  if (settings.device != hccl::DeviceType::Ascend910B) {
    reject("deterministic is 1, which this kernel ignores on a 910_93; launch the _cn kernel");
  }
  if (input_bytes > 8 * MiB) return {Ccl, 3 * ranks};
  return {Data, (input_bytes < 1 * MiB ? 2 : 3) * ranks, BlockCountRule::OnePerRank};
}

inline Algorithm select_op_base(const Invocation& launch, const Settings& settings, uint64_t share) {
  using enum hccl::Command;
  const uint32_t ranks = launch.ranks;
  const bool on_910b = settings.device == hccl::DeviceType::Ascend910B;
  const Algorithm staged_once{Data, ranks}, looping{Ccl, 2 * ranks};
  switch (launch.kernel.command) {
    case AllReduce:
      return share < 16 * MiB ? staged_once : looping;
    case ReduceScatter:
      return share <= (on_910b ? 2 : 1) * MiB ? staged_once : looping;
    case ReduceScatterV:
      return share <= 2 * MiB ? staged_once : looping;
    case AllGather:
    case AllGatherV:
      return share <= 700 * KiB ? staged_once : Algorithm{Ccl, ranks + 1};
    case AllToAll:
      if (share >= 512 * KiB) {
        reject("len is ", launch.count, " (", share, " bytes), but from 512 KiB this kernel does nothing; ",
               "launch all_to_all_vc");
      }
      return {Ccl, ranks};
    case Broadcast:
      return {Ccl, ranks};
    case AllToAllV:
      return on_910b ? looping : select_grouped(Ccl, ranks);
    case AllToAllVC:
      return looping;
  }
  __builtin_unreachable();
}

inline Algorithm select_graph(const Invocation& launch, const Settings& settings, uint64_t share) {
  using enum hccl::Command;
  const uint32_t ranks = launch.ranks;
  const bool on_910b = settings.device == hccl::DeviceType::Ascend910B;
  const Algorithm direct{Input, ranks};
  const auto staged_up_to = [share](uint64_t bytes) { return share <= bytes ? Data : Input; };
  switch (launch.kernel.command) {
    case AllReduce:
      return on_910b ? direct : Algorithm{staged_up_to(kOnCoreBytes), ranks};
    case ReduceScatter:
      return on_910b ? direct : select_grouped(staged_up_to(settings.blocks / ranks * kOnCoreBytes), ranks);
    case AllToAll:
      if (on_910b)
        reject("isOpBase is 0, with which this kernel does nothing on a 910B; launch all_to_all_vc");
      [[fallthrough]];
    case AllGather:
      return on_910b ? direct : select_grouped(staged_up_to(4 * kOnCoreBytes), ranks);
    case Broadcast:
      return {Data, ranks};
    case AllToAllV:
      return direct;
    case AllToAllVC:
      return on_910b ? direct : select_grouped(Input, ranks);
    case AllGatherV:
    case ReduceScatterV:
      reject("isOpBase is 0, but this kernel has no graph mode");
  }
  __builtin_unreachable();
}

}  // namespace selection

inline Algorithm select_algorithm(const Invocation& launch, const Settings& settings, const Extents& bytes) {
  if (launch.kernel.is_sync()) [[unlikely]] {
    return {Staging::None, launch.ranks, settings.cross_node ? BlockCountRule::Any : BlockCountRule::Exact};
  }
  if (settings.cross_node) return selection::select_cross_node(launch, settings, bytes.share);
  if (settings.deterministic) return selection::select_deterministic(launch.ranks, settings, bytes.input);
  if (settings.op_base) return selection::select_op_base(launch, settings, bytes.share);
  return selection::select_graph(launch, settings, bytes.share);
}

}  // namespace aiv::kernels
