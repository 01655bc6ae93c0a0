#include "launcher/arguments.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "hccl/aiv_args_8_5.h"

namespace aiv {
namespace {

using hccl::Command;
using hccl::kNoStep;

constexpr uint32_t kNoRoot = 0xFFFFFFFF;
constexpr uint64_t kUnreadLen = 255;  // What HCCL happens to send to the superpod kernels, which ignore it.

// A struct that is reused between launches. Zeroing kilobytes would cost more than the rest of a launch, so
// it is zeroed only when a launch writes other entries than the previous one.
template <typename Args>
class ReusedArguments {
 public:
  // Launches with the same shape write the same bytes of the struct.
  Args& get_for_shape(const PlannedCall& call) {
    const Shape shape{call.collective.command, call.topology.ranks, call.plan.cross_node};
    if (shape != shape_) [[unlikely]] {
      std::memset(&args_, 0, sizeof args_);
      shape_ = shape;
    }
    return args_;
  }

 private:
  struct Shape {
    Command command;
    uint32_t ranks;
    bool cross_node;
    bool operator==(const Shape&) const = default;
  };

  alignas(64) Args args_;
  Shape shape_;
};

template <typename Structs>
struct ThreadArguments {
  ReusedArguments<typename Structs::Plain> plain;
  ReusedArguments<typename Structs::Extra> extra;
  ReusedArguments<typename Structs::ExtraV2> extra_v2;
  ReusedArguments<typename Structs::V3> v3;
};

// The kernel's elements per element of the collective: 2 where uint32 replaces an 8-byte type.
uint64_t get_count_scale(const PlannedCall& call) {
  return call.plan.kernel->type == call.collective.type ? 1 : 2;
}

// A plain loop: these arrays are too short to benefit from memcpy.
void copy_entries(std::span<const uint64_t> from, uint64_t* to, uint32_t entries, uint64_t scale = 1) {
#pragma GCC unroll 1
  for (uint32_t i = 0; i < entries; ++i) to[i] = from[i] * scale;
}

// The members that all four structs have.
template <typename Args>
void fill_shared(Args& args, const PlannedCall& call) {
  const auto& [topology, collective, plan, resources] = call;
  if (plan.cross_node) {
    args.buffersIn[0] = resources.data[topology.rank];
    args.buffersOut[0] = resources.flags[topology.rank];
    args.buffersOut[1] = resources.info_table;
  } else {
    copy_entries(resources.data, args.buffersIn, topology.ranks);
    copy_entries(resources.flags, args.buffersOut, topology.ranks);
  }
  const Command command = collective.command;
  args.input = resources.input;
  args.output = resources.output;
  args.rank = topology.rank;
  args.rankSize = topology.ranks;
  args.len = collective.count * get_count_scale(call);
  args.dataType = static_cast<uint32_t>(plan.kernel->type);
  args.reduceOp = static_cast<uint32_t>(reduces(command) ? collective.op : hccl::ReduceOp::Reserved);
  args.root = command == Command::Broadcast ? collective.root : 0;
  args.tag = resources.tag;
  if constexpr (requires { args.numBlocks; }) args.numBlocks = plan.num_blocks;
  args.isOpBase = !topology.graph_mode;
  args.bufferSize = plan.buffer_bytes;
  args.headCounterAddr = resources.counters.head;
  args.tailCounterAddr = resources.counters.tail;
  args.addOneAddr = resources.counters.add_one;
  args.isEnableCounter = resources.counters.head != 0;
  args.deterministic = reduces(command) && topology.deterministic != 0;
}

// AivKernelArgs.
template <typename Args>
  requires requires { &Args::serverNum; }
void fill(Args& args, const PlannedCall& call) {
  fill_shared(args, call);
  const Command command = call.collective.command;
  args.aivRdmaStep = kNoStep;
  // The all_to_all kernel selects its cross-node form by a server count above one.
  const bool needs_two_servers = command == Command::AllToAll && call.plan.cross_node;
  args.serverNum = std::max(call.topology.servers, needs_two_servers ? 2u : 1u);
  args.devType = static_cast<uint32_t>(command == Command::Broadcast ? hccl::DeviceType::Ascend910B
                                                                     : call.topology.device);
  args.counterMemSize = args.isEnableCounter ? sizeof(int32_t) : 0;
}

// AivKernelArgsV3.
template <typename Args>
  requires requires { &Args::step; }
void fill(Args& args, const PlannedCall& call) {
  fill_shared(args, call);
  const auto blocks_per_group = static_cast<int32_t>(std::min(call.topology.ranks, call.plan.num_blocks));
  const Command command = call.collective.command;
  args.step = command == Command::AllReduce || command == Command::Broadcast ? kNoStep : blocks_per_group;
}

template <typename Args>
void fill_sends(Args& args, const PlannedCall& call) {
  copy_entries(call.collective.send_counts, args.sendCounts, call.topology.ranks, get_count_scale(call));
  copy_entries(call.collective.send_displs, args.sendDispls, call.topology.ranks, get_count_scale(call));
}

template <typename Args>
void fill_receives(Args& args, const PlannedCall& call) {
  copy_entries(call.collective.recv_counts, args.recvCounts, call.topology.ranks, get_count_scale(call));
  copy_entries(call.collective.recv_displs, args.recvDispls, call.topology.ranks, get_count_scale(call));
}

template <typename Base>
void fill(hccl::ExtraKernelArgs<Base>& args, const PlannedCall& call) {
  const Collective& collective = call.collective;
  const uint32_t ranks = call.topology.ranks;
  fill(args.base, call);
  const uint64_t scale = get_count_scale(call);
  uint64_t max_count = 0;
  switch (collective.command) {
    case Command::AllToAllV:
      fill_sends(args, call);
      fill_receives(args, call);
      break;
    case Command::ReduceScatterV:
      fill_sends(args, call);
      max_count = std::ranges::max(collective.send_counts);
      if (call.plan.data_buffer == DataBuffer::Ccl) args.base.root = kNoRoot;
      break;
    case Command::AllGatherV:
      fill_receives(args, call);
      max_count = std::ranges::max(collective.recv_counts);
      args.base.root = kNoRoot;
      break;
    case Command::AllToAllVC:
      copy_entries(collective.count_matrix, args.sendCountMatrix, ranks * ranks, scale);
      for (uint32_t row = 0; row < ranks; ++row)
        max_count = std::max(max_count, sum_matrix_row(collective, ranks, row));
      break;
    default:  // A large all_to_all, which the all_to_all_vc kernel handles.
      std::fill_n(args.sendCountMatrix, ranks * ranks, collective.count * scale);
      max_count = ranks * collective.count;
  }
  args.base.len = args.maxCount = max_count * scale;
}

template <typename Base>
void fill(hccl::ExtraKernelArgsV2<Base>& args, const PlannedCall& call) {
  fill(args.base, call);
  args.base.len = kUnreadLen;
  if (call.collective.command == Command::AllToAllV) {
    fill_sends(args, call);
    fill_receives(args, call);
    return;
  }
  const uint32_t rank = call.topology.rank, ranks = call.topology.ranks;
  for (uint32_t peer = 0; peer < ranks; ++peer) {
    args.sendCounts[peer] = call.collective.count_matrix[rank * ranks + peer] * get_count_scale(call);
    args.recvCounts[peer] = call.collective.count_matrix[peer * ranks + rank] * get_count_scale(call);
  }
  std::exclusive_scan(args.sendCounts, args.sendCounts + ranks, args.sendDispls, uint64_t{0});
  std::exclusive_scan(args.recvCounts, args.recvCounts + ranks, args.recvDispls, uint64_t{0});
}

template <typename Args>
std::span<std::byte> pack(ReusedArguments<Args>& reused, const PlannedCall& call) {
  Args& args = reused.get_for_shape(call);
  fill(args, call);
  return std::as_writable_bytes(std::span(&args, 1));
}

template <typename Structs>
std::span<std::byte> pack_struct(const PlannedCall& call) {
  thread_local ThreadArguments<Structs> arguments;  // It has no destructor, so a launch at exit is safe.
  switch (call.plan.kernel->get_args_struct()) {
    case ArgsStruct::Plain:
      return pack(arguments.plain, call);
    case ArgsStruct::Extra:
      return pack(arguments.extra, call);
    case ArgsStruct::ExtraV2:
      return pack(arguments.extra_v2, call);
    default:
      return pack(arguments.v3, call);
  }
}

}  // namespace

std::span<std::byte> pack_arguments(const PlannedCall& call) {
  const uint32_t ranks = call.topology.ranks;
  if (call.resources.data.size() < ranks || call.resources.flags.size() < ranks) {
    throw_bad_value("a launch on ", ranks, " ranks needs the data and flag buffer of each");
  }
  if (call.topology.release->args_version == ArgsVersion::V8_5) [[unlikely]] {
    return pack_struct<hccl::v8_5::Structs>(call);
  }
  return pack_struct<hccl::Structs>(call);
}

}  // namespace aiv
