// The sizes and block counts past which a device algorithm hangs or corrupts memory.
#pragma once

#include "host_kernels/validation/algorithm.h"

namespace aiv::kernels {
namespace limits {

using enum hccl::Command;

inline constexpr uint64_t kInt32Limit = uint64_t{1} << 31;
inline constexpr uint64_t kMinSliceBytes = 2 * 32;  // Slices are aligned to 32, and some kernels keep two.

inline void check_ranks(const Invocation& launch, const Settings& settings) {
  constexpr uint32_t kMax910BRanks = 8;
  if (launch.ranks <= kMax910BRanks) return;
  const hccl::Command command = launch.kernel.command;
  if (command == ReduceScatterV || command == AllGatherV) {
    reject("rankSize is ", launch.ranks, ", but this kernel supports at most ", kMax910BRanks);
  }
  // HCCL's broadcast and sync kernels send devType 910B on every device.
  if (settings.device == hccl::DeviceType::Ascend910B && command != Broadcast && !launch.kernel.is_sync()) {
    reject("rankSize is ", launch.ranks, ", but a 910B supports at most ", kMax910BRanks);
  }
}

inline bool supports_block_count(const Algorithm& algorithm, uint32_t blocks, uint32_t ranks) {
  if (algorithm.block_count_rule == BlockCountRule::WholeGroupsOrShared) {
    return blocks <= algorithm.blocks && (blocks < ranks || blocks % ranks == 0);
  }
  if (blocks >= algorithm.blocks) return blocks == algorithm.blocks;
  if (algorithm.block_count_rule == BlockCountRule::Any) return true;
  if (algorithm.block_count_rule == BlockCountRule::OnePerRank) return blocks == ranks;
  if (algorithm.block_count_rule == BlockCountRule::WholeGroups)
    return blocks >= ranks && blocks % ranks == 0;
  return algorithm.block_count_rule == BlockCountRule::Pairs && blocks % 2 == 0;
}

inline void check_blocks(const Invocation& launch, const Settings& settings, const Extents& bytes,
                         const Algorithm& algorithm) {
  // By BlockCountRule.
  static constexpr const char* kAlternatives[] = {"",
                                                  " or one per rank",
                                                  " or a smaller multiple of rankSize",
                                                  " at most, and past rankSize a multiple of it",
                                                  " or a smaller even number",
                                                  " or fewer"};
  const uint32_t blocks = settings.blocks, ranks = launch.ranks;
  if (!supports_block_count(algorithm, blocks, ranks)) {
    reject("numBlocks is ", blocks, ", but for ", ranks, " ranks and ", bytes.share,
           " bytes this kernel needs ", algorithm.blocks,
           kAlternatives[static_cast<int>(algorithm.block_count_rule)]);
  }
  if (!settings.cross_node) return;

  constexpr uint32_t kMaxPeersPerBlock = 20;
  if (blocks * kMaxPeersPerBlock < ranks) {
    reject("numBlocks is ", blocks, " for ", ranks, " ranks, but a block handles at most ",
           kMaxPeersPerBlock);
  }
  if (launch.kernel.command == AllGather || launch.kernel.command == ReduceScatter) {
    const auto group = static_cast<int32_t>(std::min(ranks, blocks));
    if (settings.step != group) reject("step is ", settings.step, ", but a group has ", group, " blocks");
  }
}

// The smallest CCL buffer in which the algorithm makes progress.
inline uint64_t get_min_ccl_bytes(const Invocation& launch, const Settings& settings, const Extents& bytes) {
  const hccl::Command command = launch.kernel.command;
  uint64_t per_rank = kMinSliceBytes;
  if (command == AllToAll && !settings.cross_node) per_rank = bytes.share;
  if (command == AllToAllVC || (command == AllToAllV && settings.device == hccl::DeviceType::Ascend910B)) {
    per_rank = kBatchBytes;
  }
  return launch.ranks * per_rank;
}

inline void check_buffer_size(const Invocation& launch, const Settings& settings, const Extents& bytes,
                              Staging staging) {
  const uint64_t buffer_bytes = settings.buffer_bytes;
  const auto require_bytes = [buffer_bytes](uint64_t needed, const char* buffer) {
    if (buffer_bytes < needed)
      reject("bufferSize is ", buffer_bytes, ", but this launch needs ", needed, " bytes of ", buffer);
  };
  switch (staging) {
    case Staging::Data:
      if (buffer_bytes != hccl::kDataBufferBytes) {
        reject("bufferSize is ", buffer_bytes, ", but for ", bytes.share,
               " bytes this kernel stages in the DATA buffer, of ", hccl::kDataBufferBytes);
      }
      return;
    case Staging::Ccl:
      return require_bytes(get_min_ccl_bytes(launch, settings, bytes), "CCL buffer");
    case Staging::Input:
      return require_bytes(bytes.input, "input");
    case Staging::None:
      return;
    case Staging::Scratch:
      if (launch.kernel.command == Broadcast) return require_bytes(bytes.input, "scratch");
      const uint64_t side = launch.ranks + 1;
      const uint64_t padding = launch.kernel.command == AllReduce ? side * side * settings.element_bytes : 0;
      return require_bytes(2 * bytes.input + padding, "scratch");
  }
}

// A looping kernel uses one of the launch's sub-tags on each batch, and one on each pass over its buffer.
inline void check_sub_tags(const Invocation& launch, const Settings& settings, const Extents& bytes) {
  constexpr uint64_t kSubTags = 1 << 15;
  if (bytes.share <= kSubTags / 2 * kMinSliceBytes) return;  // Skips the divisions.
  const hccl::Command command = launch.kernel.command;
  const bool has_whole_buffer = command == Broadcast || command == AllGather || command == AllGatherV;
  const uint64_t per_peer = command == AllReduce ? bytes.share / launch.ranks : bytes.share;
  const uint64_t batches = per_peer / (command == Broadcast ? kOnCoreBytes : kBatchBytes);
  const uint64_t passes = per_peer / (settings.buffer_bytes / (has_whole_buffer ? 1 : launch.ranks));
  if (batches + passes >= kSubTags) {
    reject("moving ", per_peer, " bytes per peer with bufferSize ", settings.buffer_bytes, " takes ",
           batches + passes, " sub-tags, but a launch has ", kSubTags);
  }
}

inline void check_scatter_displacements(const Invocation& launch, const Settings& settings,
                                        const Extents& bytes, Staging staging) {
  constexpr uint64_t kStagingHalfBytes = 16 * MiB;
  if (staging == Staging::Data && bytes.input > kStagingHalfBytes) {
    reject("sendDispls and sendCounts reach byte ", bytes.input,
           ", but data is staged at its displacement in ", kStagingHalfBytes, " bytes");
  }
  if (bytes.input < kInt32Limit * settings.element_bytes) return;
  for (uint32_t rank = 0; rank < launch.ranks; ++rank) {
    if (launch.send_counts[rank] > 0 && launch.send_displs[rank] >= kInt32Limit) {
      reject("sendDispls[", rank, "] is ", launch.send_displs[rank],
             ", which overflows a signed 32-bit offset");
    }
  }
}

// These kernels hold the offset of a rank's share in a signed 32-bit value.
inline void check_share_offsets(const Invocation& launch, const Settings& settings) {
  if (launch.count * launch.ranks < kInt32Limit || settings.cross_node || settings.deterministic) return;
  const hccl::Command command = launch.kernel.command;
  const bool overflows = settings.op_base
                             ? command == AllGather && launch.count * (launch.ranks - 1) >= kInt32Limit
                             : (command == AllGather || command == ReduceScatter) &&
                                   settings.device == hccl::DeviceType::Ascend910B;
  if (overflows) {
    reject("len is ", launch.count, ", which for ", launch.ranks, " ranks overflows a signed 32-bit offset");
  }
}

}  // namespace limits

inline void check_device_limits(const Invocation& launch, const Settings& settings, const Extents& bytes,
                                const Algorithm& algorithm) {
  limits::check_ranks(launch, settings);
  limits::check_blocks(launch, settings, bytes, algorithm);
  limits::check_buffer_size(launch, settings, bytes, algorithm.staging);
  limits::check_share_offsets(launch, settings);
  if (algorithm.staging == Staging::Ccl) limits::check_sub_tags(launch, settings, bytes);
  if (launch.kernel.command == hccl::Command::ReduceScatterV) {
    limits::check_scatter_displacements(launch, settings, bytes, algorithm.staging);
  }
}

}  // namespace aiv::kernels
