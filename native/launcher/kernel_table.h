// The AIV kernels of all releases, in HCCL's order of registration.
#pragma once

#include <cstdint>
#include <iterator>
#include <string_view>

#include "hccl/aiv_kernels.h"
#include "hccl/types.h"

namespace aiv {

// The argument struct that a kernel takes: AivKernelArgs, AivExtraKernelArgs, ...V2 or AivKernelArgsV3.
enum class ArgsStruct : uint32_t { Plain, Extra, ExtraV2, V3 };

constexpr uint64_t stub_key(hccl::Command command, hccl::DataType type, hccl::ArgsType args_type) {
  return (static_cast<uint64_t>(command) << 40) + (static_cast<uint64_t>(type) << 20) +
         static_cast<uint64_t>(args_type);
}

struct Kernel {
  const char* name;
  const char* op;
  const char* binary;  // In the releases that have one file per collective.
  hccl::Command command;
  hccl::ArgsType args_type;
  hccl::DataType type;

  constexpr ArgsStruct get_args_struct() const {
    using enum hccl::Command;
    if (args_type == hccl::ArgsType::Simple) return ArgsStruct::V3;
    if (args_type == hccl::ArgsType::SuperPod) return ArgsStruct::ExtraV2;
    const bool has_counts =
        command == AllToAllV || command == AllToAllVC || command == AllGatherV || command == ReduceScatterV;
    return has_counts ? ArgsStruct::Extra : ArgsStruct::Plain;
  }
};

// clang-format off
#define AIV_KERNEL_ROW(op, stem, command, args_type, type, suffix) \
  {"aiv_" #stem "_" #suffix, #op, "hccl_aiv_" #op "_op.o", \
   hccl::Command::command, hccl::ArgsType::args_type, hccl::DataType::type},
inline constexpr Kernel kKernels[] = {
    HCCL_AIV_BROADCAST_KERNELS_9_2(AIV_KERNEL_ROW, HCCL_AIV_ALL_TYPES)
    HCCL_AIV_NON_BROADCAST_KERNELS(AIV_KERNEL_ROW, HCCL_AIV_ALL_TYPES)
    {"hccl_aiv_sync", "sync", "hccl_aiv_sync_op.o",
     hccl::kSyncCommand, hccl::ArgsType::Server, hccl::kSyncDataType},
    {"hccl_aiv_sync_cn", "sync", "hccl_aiv_sync_op.o",
     hccl::kSyncCommand, hccl::ArgsType::Simple, hccl::kSyncDataType},
};
// clang-format on
#undef AIV_KERNEL_ROW

inline constexpr size_t kKernelCount = std::size(kKernels);

inline size_t get_index(const Kernel& kernel) { return &kernel - kKernels; }

inline const Kernel& get_sync_kernel(bool cross_node) {
  return kKernels[kKernelCount - (cross_node ? 1 : 2)];
}

// Both return null if there is no such kernel. The first finds only the collectives' kernels.
const Kernel* find_kernel(hccl::Command command, hccl::DataType type, hccl::ArgsType args_type) noexcept;
const Kernel* find_kernel(std::string_view name) noexcept;

}  // namespace aiv
