// Reads any of the four argument structs, and checks each member on its own.
#pragma once

#include "hccl/aiv_args_8_5.h"
#include "host_kernels/invocation.h"
#include "host_kernels/validation/rejection.h"
#include "support/units.h"

namespace aiv::kernels {

// The rest of a launch's arguments: settings that only a device uses, and addresses that are not yet mapped.
struct Settings {
  hccl::DeviceType device;
  uint32_t servers;  // 0 if the struct has no serverNum.
  uint32_t blocks;
  int32_t step;  // AivKernelArgsV3 only.
  bool op_base;
  bool deterministic;
  bool cross_node;  // Peers are found through the INFO table.
  bool counters_on;
  uint64_t element_bytes;
  uint64_t len;
  uint64_t max_count;  // AivExtraKernelArgs only.
  uint64_t buffer_bytes;
  const uint64_t* buffers_in;
  const uint64_t* buffers_out;
  uint64_t input;
  uint64_t output;
  uint64_t head_counter;
  uint64_t tail_counter;
  uint64_t add_one;
};

namespace decoder {

template <typename Args>
const Args& cast_arguments(const mock::KernelCall& call, const char* name) {
  if (call.args_bytes != sizeof(Args)) {
    reject("the arguments are ", call.args_bytes, " bytes long, but this kernel takes ", name, ", of ",
           sizeof(Args));
  }
  return *reinterpret_cast<const Args*>(call.args);
}

inline bool read_boolean(const char* member, uint64_t value) {
  if (value > 1) reject(member, " is ", value, ", not 0 or 1");
  return value;
}

inline hccl::ReduceOp read_reduce_op(uint32_t value) {
  using enum hccl::ReduceOp;
  const auto op = static_cast<hccl::ReduceOp>(value);
  if (op != Sum && op != Max && op != Min) {
    reject("reduceOp is ", value, ", but a device overwrites unless it is SUM (0), MAX (2) or MIN (3)");
  }
  return op;
}

// The members that all four structs have.
template <typename Args>
void read_common(const Args& args, const mock::KernelCall& call, Invocation& launch, Settings& settings) {
  using enum hccl::Command;
  const hccl::Command command = launch.kernel.command;
  const auto type = static_cast<uint32_t>(launch.kernel.type);
  const uint32_t max_ranks = settings.cross_node ? hccl::kMaxSuperPodRanks : hccl::kMaxServerRanks;
  if (args.dataType != type) reject("dataType is ", args.dataType, ", but this kernel's is ", type);
  if (args.rankSize < 1 || args.rankSize > max_ranks) {
    reject("rankSize is ", args.rankSize, ", outside 1 to ", max_ranks);
  }
  if (args.rank >= args.rankSize) reject("rank is ", args.rank, ", but rankSize is ", args.rankSize);
  if (args.tag < 1 || args.tag > hccl::kLastTag)
    reject("tag is ", args.tag, ", outside 1 to ", hccl::kLastTag);
  if constexpr (requires { args.numBlocks; }) {
    if (args.numBlocks != call.num_blocks) {
      reject("numBlocks is ", args.numBlocks, ", but the launch started ", call.num_blocks, " blocks");
    }
  }
  if (call.num_blocks > call.vector_cores) {
    reject("numBlocks is ", call.num_blocks, ", but only ", call.vector_cores,
           " vector cores are available, and the blocks wait for each other");
  }
  if (command == Broadcast && args.root >= args.rankSize) {
    reject("root is ", args.root, ", but rankSize is ", args.rankSize);
  }

  const bool has_tree = command == AllReduce || command == ReduceScatter;
  launch.rank = args.rank;
  launch.ranks = args.rankSize;
  launch.tag = args.tag;
  launch.root = command == Broadcast ? args.root : 0;
  launch.op =
      has_tree || command == ReduceScatterV ? read_reduce_op(args.reduceOp) : hccl::ReduceOp::Reserved;

  settings.blocks = call.num_blocks;
  settings.op_base = read_boolean("isOpBase", args.isOpBase);
  settings.deterministic = read_boolean("deterministic", args.deterministic) && has_tree;
  settings.counters_on = read_boolean("isEnableCounter", args.isEnableCounter);
  settings.element_bytes = launch.kernel.is_sync() ? 0 : element_bytes(launch.kernel.type);
  settings.len = args.len;
  settings.buffer_bytes = args.bufferSize;
  settings.buffers_in = args.buffersIn;
  settings.buffers_out = args.buffersOut;
  settings.input = args.input;
  settings.output = args.output;
  settings.head_counter = args.headCounterAddr;
  settings.tail_counter = args.tailCounterAddr;
  settings.add_one = args.addOneAddr;
}

template <typename Structs>
void read_simple(const mock::KernelCall& call, Invocation& launch, Settings& settings) {
  const auto& args = cast_arguments<typename Structs::V3>(call, "AivKernelArgsV3");
  settings.device = hccl::DeviceType::Ascend910_93;
  settings.servers = 0;
  settings.step = args.step;
  settings.cross_node = true;
  read_common(args, call, launch, settings);
}

template <typename Args>
void point_to_counts(const Args& args, bool sends, bool receives, Invocation& launch) {
  launch.send_counts = sends ? args.sendCounts : nullptr;
  launch.send_displs = sends ? args.sendDispls : nullptr;
  launch.recv_counts = receives ? args.recvCounts : nullptr;
  launch.recv_displs = receives ? args.recvDispls : nullptr;
}

// Reads the members that follow the AivKernelArgs at the start of the other three structs, and returns that.
template <typename Structs>
const auto& read_extras(const mock::KernelCall& call, Invocation& launch, Settings& settings) {
  using enum hccl::Command;
  const hccl::Command command = launch.kernel.command;
  if (launch.kernel.args_type == hccl::ArgsType::SuperPod) {
    const auto& args = cast_arguments<typename Structs::ExtraV2>(call, "AivExtraKernelArgsV2");
    point_to_counts(args, true, true, launch);
    return args.base;
  }
  if (command == AllToAllV || command == AllToAllVC || command == AllGatherV || command == ReduceScatterV) {
    const auto& args = cast_arguments<typename Structs::Extra>(call, "AivExtraKernelArgs");
    point_to_counts(args, command == AllToAllV || command == ReduceScatterV,
                    command == AllToAllV || command == AllGatherV, launch);
    if (command == AllToAllVC) launch.count_matrix = args.sendCountMatrix;
    settings.max_count = args.maxCount;
    return args.base;
  }
  return cast_arguments<typename Structs::Plain>(call, "AivKernelArgs");
}

template <typename Structs>
void read_full(const mock::KernelCall& call, Invocation& launch, Settings& settings) {
  using enum hccl::DeviceType;
  const auto& args = read_extras<Structs>(call, launch, settings);
  settings.device = static_cast<hccl::DeviceType>(args.devType);
  if (settings.device != Ascend910B && settings.device != Ascend910_93) {
    reject("devType is ", args.devType, ", neither 910B (2) nor 910_93 (4)");
  }
  settings.servers = args.serverNum;
  settings.cross_node = settings.device == Ascend910_93 &&
                        (launch.kernel.args_type == hccl::ArgsType::SuperPod ||
                         (launch.kernel.command == hccl::Command::AllToAll && args.serverNum > 1));
  if (launch.kernel.args_type == hccl::ArgsType::SuperPod && !settings.cross_node) {
    reject("devType is ", args.devType, ", but only a 910_93 (4) runs this kernel");
  }
  if (args.serverNum == 0) reject("serverNum is 0");
  if (args.serverNum > 1 && !settings.cross_node) {
    reject("serverNum is ", args.serverNum, ", but with devType ", args.devType,
           " this kernel supports one server");
  }
  if (args.aivRdmaStep >= 0) {
    reject("aivRdmaStep is ", args.aivRdmaStep, ", which selects one step of an RDMA algorithm; send -1");
  }
  read_common(args, call, launch, settings);
  if (settings.counters_on && args.counterMemSize != sizeof(int32_t)) {
    reject("counterMemSize is ", args.counterMemSize, ", but an op counter has 4 bytes");
  }
}

template <typename Structs>
void read_struct(const mock::KernelCall& call, Invocation& launch, Settings& settings) {
  if (launch.kernel.args_type == hccl::ArgsType::Simple) return read_simple<Structs>(call, launch, settings);
  read_full<Structs>(call, launch, settings);
}

}  // namespace decoder

// Also fills the members of `launch` that the struct gives directly. Its `kernel` must be set.
inline Settings decode_arguments(const mock::KernelCall& call, Invocation& launch) {
  Settings settings{};
  launch.send_counts = launch.send_displs = launch.recv_counts = launch.recv_displs = nullptr;
  launch.count_matrix = nullptr;
  if (launch.kernel.release.has_8_5_structs) [[unlikely]] {
    decoder::read_struct<hccl::v8_5::Structs>(call, launch, settings);
  } else {
    decoder::read_struct<hccl::Structs>(call, launch, settings);
  }
  const bool halves_first = settings.cross_node && !launch.kernel.release.reduces_adjacent_first;
  using enum reduction::Order;
  launch.order = !settings.deterministic ? Ranks : halves_first ? HalvingTree : AdjacentTree;
  return settings;
}

}  // namespace aiv::kernels
