// How the CANN releases differ, as one row of data for each. docs/launcher.md lists the same facts.
#pragma once

#include <atomic>
#include <string>

#include "launcher/kernel_table.h"
#include "support/units.h"

namespace aiv {

enum class ArgsVersion : uint32_t { V8_5, V9_0 };

// What clears a FLAG buffer before a tag cycle.
enum class FlagClearing : uint32_t {
  Kernel,         // The collective's kernel, at tag 1.
  SyncKernel,     // The sync kernel: a barrier at tag 1, the clearing at tag 2, a barrier at tag 3.
  SyncAndMemcpy,  // The sync kernel at tag 1, a device copy of zeros, the sync kernel at tag 2.
};

// The 910_93's deterministic kernels.
enum class DeterministicKernels : uint32_t {
  HalvesFirst,
  AdjacentFirst,   // The 910B's order, but only while each rank has a block.
  Unsynchronized,  // As AdjacentFirst, and without pipeline barriers, so never launched.
};

// The defaults are those of 9.1-late.
struct Release {
  const char* name;
  const char* combined_binary = nullptr;  // The file of all kernels; null if each collective has its own.
  ArgsVersion args_version = ArgsVersion::V9_0;
  FlagClearing server_clearing = FlagClearing::Kernel;
  FlagClearing cross_node_clearing = FlagClearing::Kernel;
  DeterministicKernels deterministic_kernels = DeterministicKernels::HalvesFirst;
  bool has_8_byte_kernels = true;
  bool has_cross_node_broadcast = false;

  // Fixes were backported without a change of symbols, so each defect is assumed for the whole release.
  bool lacks_pipeline_barriers = false;               // In broadcast and the small reduce_scatter_v.
  bool has_unknown_reduce_scatter_threshold = false;  // On a 910_93 it is 1 or 2 MiB, by build.
  bool has_last_pass_race = false;  // In all_gather_cn and reduce_scatter_cn, with several blocks per peer.

  constexpr FlagClearing get_flag_clearing(bool cross_node) const {
    return cross_node ? cross_node_clearing : server_clearing;
  }

  constexpr bool has_kernel(const Kernel& kernel) const {
    const bool is_simple = kernel.args_type == hccl::ArgsType::Simple;
    if (kernel.command == hccl::kSyncCommand) return get_flag_clearing(is_simple) != FlagClearing::Kernel;
    if (kernel.command == hccl::Command::Broadcast && is_simple) return has_cross_node_broadcast;
    return has_8_byte_kernels || element_bytes(kernel.type) < 8;
  }

  constexpr const char* get_binary(const Kernel& kernel) const {
    return combined_binary ? combined_binary : kernel.binary;
  }
};

inline constexpr Release kReleases[] = {
    {.name = "8.5",
     .combined_binary = "hccl_aiv_op_ascend910B.o",
     .args_version = ArgsVersion::V8_5,
     .server_clearing = FlagClearing::SyncAndMemcpy,
     .cross_node_clearing = FlagClearing::SyncAndMemcpy,
     .deterministic_kernels = DeterministicKernels::Unsynchronized,
     .has_8_byte_kernels = false,
     .lacks_pipeline_barriers = true,
     .has_unknown_reduce_scatter_threshold = true,
     .has_last_pass_race = true},
    {.name = "9.0",
     .combined_binary = "hccl_aiv_op_ascend910B.o",
     .deterministic_kernels = DeterministicKernels::AdjacentFirst,
     .has_8_byte_kernels = false,
     .lacks_pipeline_barriers = true,
     .has_unknown_reduce_scatter_threshold = true,
     .has_last_pass_race = true},
    {.name = "9.1-early-102",
     .server_clearing = FlagClearing::SyncKernel,
     .has_8_byte_kernels = false,
     .lacks_pipeline_barriers = true},
    {.name = "9.1-early", .server_clearing = FlagClearing::SyncKernel},
    {.name = "9.1-late"},
    {.name = "9.2", .has_cross_node_broadcast = true},
};

inline constexpr const Release& kDefaultRelease = kReleases[4];
static_assert(std::string_view(kDefaultRelease.name) == "9.1-late");

inline uint32_t get_index(const Release& release) { return static_cast<uint32_t>(&release - kReleases); }

// Identifies the release of an install from the symbols of its kernel files, and throws if it is unsupported.
// The bindings set it, since Python reads the ELF files. It may take the GIL.
using ReleaseDetector = const Release& (*)(const std::string& home);
inline std::atomic<ReleaseDetector> release_detector{nullptr};

}  // namespace aiv
