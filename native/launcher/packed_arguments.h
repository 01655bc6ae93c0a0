// Reads an argument struct that is already packed, and derives the sync kernel's arguments from it.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "hccl/aiv_args.h"
#include "launcher/release.h"

namespace aiv {

// The members that determine how a struct is launched.
struct LaunchFields {
  uint32_t rank;
  uint32_t ranks;
  int32_t tag;
  std::optional<uint32_t> num_blocks;  // The structs of 8.5 have none.
  bool cross_node;
  bool uses_rdma;
  std::array<uint64_t, hccl::kMaxServerRanks> buffers_out;

  uint64_t get_flag_address() const { return buffers_out[cross_node ? 0 : rank]; }
};

// Throws unless `args` is a struct with which `kernel` can be launched on `release`.
LaunchFields validate_arguments(const Kernel& kernel, const Release& release,
                                std::span<const std::byte> args);

// Throws unless `kernel` can be launched with this block count.
void validate_block_count(const Kernel& kernel, uint32_t num_blocks);

// The arguments of the sync kernel for the FLAG buffers of a collective's launch.
std::vector<std::byte> pack_sync_arguments(const Release& release, const LaunchFields& collective,
                                           int32_t tag);

}  // namespace aiv
