// Selects the single launch for a collective, as HCCL does without its size policies.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "hccl/types.h"
#include "launcher/release.h"
#include "support/error.h"

namespace aiv {

struct Topology {
  hccl::DeviceType device;
  uint32_t rank;
  uint32_t ranks;
  uint32_t servers;
  uint32_t vector_cores;
  uint64_t ccl_bytes;
  uint32_t deterministic;  // HCCL's level: 0, 1 or 2.
  bool graph_mode;
  const Release* release = &kDefaultRelease;
};

// In elements. Each span that the command uses has an entry per rank; the matrix has one per pair.
struct Collective {
  hccl::Command command;
  hccl::DataType type;
  hccl::ReduceOp op = hccl::ReduceOp::Reserved;
  uint32_t root = 0;
  uint64_t count = 0;
  std::span<const uint64_t> send_counts{}, send_displs{};  // all_to_all_v and reduce_scatter_v.
  std::span<const uint64_t> recv_counts{}, recv_displs{};  // all_to_all_v and all_gather_v.
  std::span<const uint64_t> count_matrix{};                // all_to_all_vc.
};

constexpr bool reduces(hccl::Command command) {
  using enum hccl::Command;
  return command == AllReduce || command == ReduceScatter || command == ReduceScatterV;
}

// How many elements rank `row` sends in an all_to_all_vc.
uint64_t sum_matrix_row(const Collective& collective, uint32_t ranks, uint32_t row) noexcept;

// What the buffersIn side of the arguments points to.
enum class DataBuffer : uint32_t { Ccl, Data, Input, Scratch };

struct Plan {
  const Kernel* kernel;  // For an 8-byte type it may be that of uint32; the packer then doubles the counts.
  uint32_t num_blocks;
  DataBuffer data_buffer;
  uint64_t buffer_bytes;
  bool cross_node;        // Peers are found through the INFO table.
  const char* deviation;  // How and why the launch differs from HCCL's; null if it does not.
};

// Why no single launch supports a collective.
struct Declined {
  hccl::Result code;
  const char* reason;
  ErrorKind kind;  // BadValue if the call itself is wrong, else Unsupported.
};

// Returns nothing, and sets `why`, if no launch supports the collective or it would exceed a hard limit or
// trigger a defect of the kernel.
std::optional<Plan> plan(const Topology& topology, const Collective& collective,
                         Declined* why = nullptr) noexcept;

// The maximum bytes that one all_to_all_v launch may move between two ranks. The same on every rank.
uint64_t get_max_bytes_per_peer(const Topology& topology) noexcept;

// Whether deterministic reductions combine adjacent ranks first, as the 910B's tree does, instead of
// combining the two halves of the ranks.
inline bool reduces_adjacent_first(const Topology& topology) noexcept {
  return topology.device == hccl::DeviceType::Ascend910B ||
         topology.release->deterministic_kernels != DeterministicKernels::HalvesFirst;
}

// HCCL's device type for a SoC name. Throws if that chip has no supported AIV kernels.
hccl::DeviceType parse_device_type(std::string_view soc_name);

inline const char* get_kernel_name(const Plan& plan) noexcept { return plan.kernel->name; }

}  // namespace aiv
