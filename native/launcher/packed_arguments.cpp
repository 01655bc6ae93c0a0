#include "launcher/packed_arguments.h"

#include <algorithm>
#include <cstring>

#include "hccl/aiv_args_8_5.h"
#include "support/error.h"

namespace aiv {
namespace {

// `Args` is the kernel's struct, or the AivKernelArgs at its start.
template <typename Args>
LaunchFields read_fields(const Kernel& kernel, std::span<const std::byte> bytes) {
  Args args;
  std::memcpy(&args, bytes.data(), sizeof args);
  LaunchFields fields{
      args.rank, args.rankSize, args.tag, {}, kernel.args_type != hccl::ArgsType::Server, false, {}};
  std::ranges::copy(args.buffersOut, fields.buffers_out.begin());
  if constexpr (requires { args.numBlocks; }) fields.num_blocks = args.numBlocks;
  if constexpr (requires { args.serverNum; }) {
    fields.cross_node |= kernel.command == hccl::Command::AllToAll && args.serverNum > 1;
    fields.uses_rdma = args.aivRdmaStep >= 0;
  }

  if (const auto type = static_cast<uint32_t>(kernel.type); args.dataType != type) {
    throw_bad_value(kernel.name, " needs dataType ", type, ", not ", args.dataType);
  }
  const uint32_t max_ranks =
      fields.cross_node || fields.uses_rdma ? hccl::kMaxSuperPodRanks : hccl::kMaxServerRanks;
  if (args.rankSize == 0 || args.rankSize > max_ranks) {
    throw_bad_value(kernel.name, " needs a rankSize from 1 to ", max_ranks, ", not ", args.rankSize);
  }
  if (args.rank >= args.rankSize) {
    throw_bad_value(kernel.name, " needs a rank below rankSize ", args.rankSize, ", not ", args.rank);
  }
  if (fields.num_blocks) validate_block_count(kernel, *fields.num_blocks);
  return fields;
}

template <typename Structs>
LaunchFields validate_struct(const Kernel& kernel, const Release& release, std::span<const std::byte> args) {
  constexpr size_t kBytes[] = {sizeof(typename Structs::Plain), sizeof(typename Structs::Extra),
                               sizeof(typename Structs::ExtraV2), sizeof(typename Structs::V3)};
  const ArgsStruct args_struct = kernel.get_args_struct();
  if (const size_t expected = kBytes[static_cast<uint32_t>(args_struct)]; args.size() != expected) {
    throw_bad_value(kernel.name, " takes ", expected, " bytes of arguments, not ", args.size(), ", on CANN ",
                    release.name);
  }
  return args_struct == ArgsStruct::V3 ? read_fields<typename Structs::V3>(kernel, args)
                                       : read_fields<typename Structs::Plain>(kernel, args);
}

// The kernel reads only the FLAG addresses, the ranks and the tag. The rest are HCCL's defaults.
template <typename Args>
std::vector<std::byte> pack_sync_struct(const LaunchFields& collective, int32_t tag) {
  Args args;
  std::memset(&args, 0, sizeof args);
  std::copy_n(collective.buffers_out.begin(), std::size(args.buffersIn), args.buffersIn);
  std::copy_n(collective.buffers_out.begin(), std::size(args.buffersOut), args.buffersOut);
  args.rank = collective.rank;
  args.rankSize = collective.ranks;
  args.dataType = static_cast<uint32_t>(hccl::kSyncDataType);
  args.reduceOp = static_cast<uint32_t>(hccl::ReduceOp::Reserved);
  args.tag = tag;
  args.isOpBase = true;
  args.bufferSize = 200 * MiB;
  if constexpr (requires { args.numBlocks; }) args.numBlocks = collective.ranks;
  if constexpr (requires { args.serverNum; }) {
    args.aivRdmaStep = hccl::kNoStep;
    args.serverNum = 1;
    args.devType = static_cast<uint32_t>(hccl::DeviceType::Ascend910B);
  }
  const auto bytes = std::as_bytes(std::span(&args, 1));
  return {bytes.begin(), bytes.end()};
}

}  // namespace

LaunchFields validate_arguments(const Kernel& kernel, const Release& release,
                                std::span<const std::byte> args) {
  if (!release.has_kernel(kernel)) throw_bad_value("CANN ", release.name, " has no kernel ", kernel.name);
  return release.args_version == ArgsVersion::V8_5
             ? validate_struct<hccl::v8_5::Structs>(kernel, release, args)
             : validate_struct<hccl::Structs>(kernel, release, args);
}

void validate_block_count(const Kernel& kernel, uint32_t num_blocks) {
  if (num_blocks == 0 || num_blocks > hccl::kMaxBlocks) {
    throw_bad_value(kernel.name, " needs numBlocks from 1 to ", hccl::kMaxBlocks, ", not ", num_blocks);
  }
}

std::vector<std::byte> pack_sync_arguments(const Release& release, const LaunchFields& collective,
                                           int32_t tag) {
  // After 8.5 only the one-server form has a sync kernel.
  if (release.args_version != ArgsVersion::V8_5)
    return pack_sync_struct<hccl::AivKernelArgs>(collective, tag);
  return collective.cross_node ? pack_sync_struct<hccl::v8_5::AivKernelArgsV3>(collective, tag)
                               : pack_sync_struct<hccl::v8_5::AivKernelArgs>(collective, tag);
}

}  // namespace aiv
