// What distinguishes one host kernel from another. Every entry point compiles this file, so it stays small.
#pragma once

#include "hccl/types.h"

namespace aiv::kernels {

// How a release's kernels behave. It shares nothing with the launcher's table, so that each checks the other.
struct ReleaseTraits {
  bool has_8_5_structs = false;
  bool has_102_kernels = false;
  bool is_before_9_1 = false;
  bool reduces_adjacent_first = false;  // On a 910_93 too.
  bool has_cross_node_sync = false;
  uint8_t sync_launch_count = 0;  // In the sequence that clears the flags; 0 if the kernels clear them.
};

inline constexpr ReleaseTraits kRelease_8_5{.has_8_5_structs = true,
                                            .has_102_kernels = true,
                                            .is_before_9_1 = true,
                                            .reduces_adjacent_first = true,
                                            .has_cross_node_sync = true,
                                            .sync_launch_count = 2};
inline constexpr ReleaseTraits kRelease_9_0{
    .has_102_kernels = true, .is_before_9_1 = true, .reduces_adjacent_first = true};
inline constexpr ReleaseTraits kRelease_9_1_early_102{.has_102_kernels = true, .sync_launch_count = 3};
inline constexpr ReleaseTraits kRelease_9_1_early{.sync_launch_count = 3};
inline constexpr ReleaseTraits kRelease_9_1_late{};
inline constexpr ReleaseTraits kRelease_9_2{};

struct KernelId {
  hccl::Command command;
  hccl::ArgsType args_type;
  hccl::DataType type;
  ReleaseTraits release;

  constexpr bool is_sync() const { return command == hccl::kSyncCommand; }
};

}  // namespace aiv::kernels
