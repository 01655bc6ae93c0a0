// Each kernel selects its algorithm from the same size thresholds as the planner, so they cannot be tuned:
// the wrong buffer or block count for a size hangs a device or gives a wrong result.
#include "launcher/planner.h"

#include <algorithm>
#include <numeric>

#include "hccl/aiv_args.h"
#include "launcher/kernel_defects.h"
#include "support/units.h"

namespace aiv {
namespace {

using defects::kOnChipBytes;
using hccl::ArgsType;
using hccl::Command;
using hccl::DeviceType;

constexpr uint64_t kBatchBytes = kOnChipBytes / 2;
constexpr uint64_t kDataHalfBytes = 16 * MiB;  // Odd and even tags each stage in their own half of DATA.
constexpr uint64_t kEmptyInputBytes = 32;      // The input of a rank that sends nothing in graph mode.
constexpr uint64_t kInt32Limit = uint64_t{1} << 31;
constexpr uint64_t kMaxDisplacement = uint64_t{1} << 56;  // Above any address; sums cannot overflow.
constexpr uint32_t kMaxRanks910B = 8;
constexpr uint32_t kPeersPerBlock = 20;

// A launch owns 2^15 sub-tags, and uses one on each batch and one on each pass over its buffer.
constexpr uint64_t get_max_loop_bytes(uint64_t pass_bytes, uint64_t batch_bytes) {
  constexpr uint64_t kUsableSubTags = 32000;
  const uint64_t pass = std::min(pass_bytes, GiB);
  return kUsableSubTags * (batch_bytes * pass / (batch_bytes + pass));
}

// A deterministic cross-node pass uses half of the buffer, and a sub-tag for each level of its tree as well.
constexpr uint32_t kTreePassDivisor = 2 * 11;
constexpr uint64_t kAlwaysLoopable = MiB;  // Lets small calls skip the divisions.
static_assert(get_max_loop_bytes(MiB / hccl::kMaxSuperPodRanks / kTreePassDivisor, kBatchBytes) >=
              kAlwaysLoopable);

uint64_t find_max(std::span<const uint64_t> values) {
  uint64_t maximum = 0;
#pragma GCC unroll 1
  for (const uint64_t value : values) maximum = std::max(maximum, value);
  return maximum;
}

// Each step returns false once it has declined.
class Planner {
 public:
  Planner(const Topology& topology, const Collective& collective, Plan& plan, Declined* why)
      : topology_(topology),
        release_(*topology.release),
        call_(collective),
        plan_(plan),
        why_(why),
        ranks_(topology.ranks),
        cores_(std::min(topology.vector_cores, hccl::kMaxBlocks)),
        is_910b_(topology.device == DeviceType::Ascend910B),
        graph_(topology.graph_mode),
        deterministic_(topology.deterministic != 0 && reduces(collective.command)) {}

  bool run() {
    if (!check_topology() || !measure_counts() || !check_reduction() || !check_supported()) return false;
    if (topology_.servers > 1 || (deterministic_ && !is_910b_)) return plan_cross_node();
    const Choice choice = graph_ && !deterministic_ ? choose_graph_mode() : choose_op_base();
    const uint32_t blocks = fit_blocks(choice);
    if (blocks == 0) return has_cross_node_fallback() ? plan_cross_node() : decline_too_few_cores();
    return accept(choice.kernel, ArgsType::Server, choice.buffer, blocks, false) && check_server_limits() &&
           avoid_server_defects();
  }

 private:
  // A launch on one server, before the core limit is applied.
  struct Choice {
    Command kernel;
    DataBuffer buffer;
    uint32_t blocks;
    bool shrinks = false;  // The kernel also runs on a smaller multiple of the rank count.
  };

  [[gnu::cold]] bool decline(ErrorKind kind, hccl::Result code, const char* reason) const {
    if (why_) *why_ = {code, reason, kind};
    return false;
  }
  bool decline_invalid(const char* reason) const {
    return decline(ErrorKind::BadValue, hccl::Result::Para, reason);
  }
  bool decline_unsupported(const char* reason) const {
    return decline(ErrorKind::Unsupported, hccl::Result::NotSupport, reason);
  }
  bool decline_too_few_cores() const {
    return decline(ErrorKind::Unsupported, hccl::Result::Para,
                   "there are too few vector cores for the blocks that the kernel needs");
  }

  bool check_topology() const {
    if (ranks_ == 0) return decline_invalid("there must be at least one rank");
    if (topology_.rank >= ranks_) return decline_invalid("the rank must be below the number of ranks");
    if (topology_.servers == 0 || topology_.servers > ranks_) {
      return decline_invalid("the number of servers must be from 1 to the number of ranks");
    }
    if (topology_.ccl_bytes < MiB) return decline_invalid("the CCL buffer must hold at least 1 MiB");
    if (topology_.deterministic > 2) return decline_invalid("the deterministic level must be 0, 1 or 2");
    if (is_910b_) {
      if (topology_.servers > 1) return decline_unsupported("910B has no plan across servers; 910_93 has");
      if (ranks_ > kMaxRanks910B)
        return decline_unsupported("910B supports at most 8 ranks; 910_93 supports more");
    }
    if (ranks_ > hccl::kMaxSuperPodRanks) return decline_unsupported("a superpod holds at most 768 ranks");
    if (ranks_ > hccl::kMaxServerRanks * topology_.servers)
      return decline_unsupported("a server holds at most 16 ranks");
    return true;
  }

  // Sets `count_` to the largest per-rank element count, and `bytes_` to their size.
  bool measure_counts() {
    if (static_cast<size_t>(call_.type) >= std::size(hccl::kElementBytes)) {
      return decline_unsupported("no kernel takes this data type");
    }
    const auto per_rank = [&](auto counts, auto displs) {
      return counts.size() == ranks_ && displs.size() == ranks_;
    };
    const bool sends = call_.command == Command::AllToAllV || call_.command == Command::ReduceScatterV;
    const bool receives = call_.command == Command::AllToAllV || call_.command == Command::AllGatherV;
    if ((sends && !per_rank(call_.send_counts, call_.send_displs)) ||
        (receives && !per_rank(call_.recv_counts, call_.recv_displs))) {
      return decline_invalid("counts and displacements need one entry per rank");
    }
    if (call_.command == Command::AllToAllVC) {
      if (call_.count_matrix.size() != ranks_ * ranks_) {
        return decline_invalid("the count matrix needs one entry per pair of ranks");
      }
      count_ = find_max(call_.count_matrix);
    } else if (sends || receives) {
      count_ = std::max(sends ? find_max(call_.send_counts) : 0, receives ? find_max(call_.recv_counts) : 0);
      if ((sends && find_max(call_.send_displs) > kMaxDisplacement) ||
          (receives && find_max(call_.recv_displs) > kMaxDisplacement)) {
        return decline_invalid("a displacement exceeds the address space");
      }
    } else {
      count_ = call_.count;
    }
    kernel_type_ = call_.type;
    if (!release_.has_8_byte_kernels && element_bytes(call_.type) == 8 && count_ <= hccl::kMaxCount)
        [[unlikely]] {
      kernel_type_ = hccl::DataType::Uint32;
      count_ *= 2;
    }
    if (count_ > hccl::kMaxCount) return decline_unsupported("HCCL takes counts below 2^35");
    if (call_.command == Command::Broadcast && call_.root >= ranks_) {
      return decline_invalid("the root must be below the number of ranks");
    }
    bytes_ = count_ * element_bytes(kernel_type_);
    return true;
  }

  bool check_reduction() const {
    using enum hccl::ReduceOp;
    if (!reduces(call_.command)) return true;
    if (!find_kernel(call_.command, call_.type, ArgsType::Server)) {
      return decline_unsupported("the kernels reduce only int8, int16, int32, float16, bfloat16 and float32");
    }
    if (call_.op != Sum && call_.op != Max && call_.op != Min) {
      return decline_unsupported("the kernels reduce only by sum, max and min");
    }
    if (!deterministic_) return true;
    if (!is_910b_) {
      return release_.deterministic_kernels != DeterministicKernels::Unsynchronized ||
             decline_unsupported(
                 "this release's deterministic kernels for the 910_93 lack pipeline barriers");
    }
    if (topology_.deterministic == 2)
      return decline_unsupported("910B has no kernel for the strict deterministic level");
    if (call_.command == Command::ReduceScatterV)
      return decline_unsupported("reduce_scatter_v has no deterministic kernel");
    if (call_.command == Command::AllReduce && bytes_ > 8 * MiB) {
      return decline_unsupported("a deterministic all_reduce on 910B takes at most 8 MiB");
    }
    if (call_.command == Command::ReduceScatter && ranks_ * bytes_ > 8 * MiB) {
      return decline_unsupported(
          "the deterministic reduce_scatter kernel of the 910B hangs on an input above 8 MiB");
    }
    return true;
  }

  bool check_supported() const {
    if (ranks_ == 1) return decline_unsupported("a single rank launches nothing");
    switch (call_.command) {
      case Command::AllToAllV:
      case Command::AllToAllVC:
        return true;  // These launch even with nothing to move.
      case Command::ReduceScatterV:
      case Command::AllGatherV:
        if (!is_910b_)
          return decline_unsupported("reduce_scatter_v and all_gather_v have kernels on 910B only");
        if (graph_)
          return decline_unsupported("reduce_scatter_v and all_gather_v have no kernel in graph mode");
        if (release_.lacks_pipeline_barriers && call_.command == Command::ReduceScatterV &&
            bytes_ <= kOnChipBytes) {
          return decline_unsupported(
              "this release's reduce_scatter_v kernel lacks a pipeline barrier up to 190 KiB");
        }
        break;
      case Command::Broadcast:
        if (topology_.servers > 1) {
          if (release_.has_cross_node_broadcast) break;
          return decline_unsupported("no kernel broadcasts across servers before CANN 9.2");
        }
        if (release_.lacks_pipeline_barriers)
          return decline_unsupported("this release's broadcast kernel lacks pipeline barriers");
        if (graph_ && is_910b_) return decline_unsupported("910B has no broadcast kernel in graph mode");
        if (graph_ && bytes_ > kDataHalfBytes)
          return decline_unsupported("a broadcast in graph mode takes at most 16 MiB");
        break;
      case Command::AllReduce:
      case Command::ReduceScatter:
      case Command::AllGather:
      case Command::AllToAll:
        break;
      default:
        return decline_unsupported("no kernel supports this collective");
    }
    return count_ != 0 || decline_unsupported("a call with no elements launches nothing");
  }

  // Several blocks handle each peer.
  Choice choose_grouped(DataBuffer buffer) const {
    return {call_.command, buffer, (ranks_ <= 12 ? 4 : 3) * ranks_, true};
  }

  // Up to `limit` the call is staged whole in DATA; above it, `blocks` loop over CCL.
  Choice choose_staged(uint64_t limit, uint32_t blocks) const {
    if (bytes_ <= limit) return {call_.command, DataBuffer::Data, ranks_};
    return {call_.command, DataBuffer::Ccl, blocks};
  }

  Choice choose_deterministic_910b(uint64_t input_bytes) const {
    return {call_.command, DataBuffer::Data, (input_bytes < MiB ? 2 : 3) * ranks_, true};
  }

  Choice choose_op_base() const {
    switch (call_.command) {
      case Command::AllReduce:
        return deterministic_ ? choose_deterministic_910b(bytes_) : choose_staged(16 * MiB - 1, 2 * ranks_);
      case Command::ReduceScatter:
        if (deterministic_) return choose_deterministic_910b(ranks_ * bytes_);
        [[fallthrough]];
      case Command::ReduceScatterV:
        return choose_staged(is_910b_ ? 2 * MiB : MiB, 2 * ranks_);
      case Command::AllGather:
      case Command::AllGatherV:
        return choose_staged(700 * KiB, ranks_ + 1);
      case Command::AllToAll:
        if (bytes_ < 512 * KiB) return {Command::AllToAll, DataBuffer::Ccl, ranks_};
        [[fallthrough]];
      case Command::AllToAllVC:
        return {Command::AllToAllVC, DataBuffer::Ccl, 2 * ranks_};
      case Command::AllToAllV:
        return is_910b_ ? Choice{Command::AllToAllV, DataBuffer::Ccl, 2 * ranks_}
                        : choose_grouped(DataBuffer::Ccl);
      default:
        return {call_.command, DataBuffer::Ccl, ranks_};
    }
  }

  Choice choose_graph_mode() const {
    const Command command = call_.command;
    if (is_910b_)
      return {command == Command::AllToAll ? Command::AllToAllVC : command, DataBuffer::Input, ranks_};
    const auto staged_by = [&](uint32_t blocks_per_peer) {
      return bytes_ <= blocks_per_peer * kOnChipBytes ? DataBuffer::Data : DataBuffer::Input;
    };
    switch (command) {
      case Command::AllReduce:
        return {command, staged_by(1), ranks_};
      case Command::ReduceScatter:
        return choose_grouped(staged_by(std::min(cores_ / ranks_, 4u)));
      case Command::AllGather:
      case Command::AllToAll:
        return choose_grouped(staged_by(4));
      case Command::AllToAllVC:
        return choose_grouped(DataBuffer::Input);
      case Command::AllToAllV:
        return {command, DataBuffer::Input, ranks_};
      default:
        return {command, DataBuffer::Data, ranks_};
    }
  }

  // Zero if the kernel cannot run on the available cores.
  uint32_t fit_blocks(const Choice& choice) const {
    if (choice.blocks <= cores_) return choice.blocks;
    const uint32_t shrunk = choice.shrinks ? cores_ / ranks_ * ranks_ : 0;
    // The deterministic kernels are written only for one block per rank or their full count.
    return deterministic_ && shrunk != ranks_ ? 0 : shrunk;
  }

  bool has_cross_node_fallback() const {
    if (is_910b_ || call_.command == Command::Broadcast) return false;
    return call_.command != Command::AllToAllVC || cores_ < ranks_;
  }

  bool check_server_limits() const {
    const Command kernel = plan_.kernel->command;
    const bool loops = plan_.data_buffer == DataBuffer::Ccl;
    if (plan_.data_buffer == DataBuffer::Input) {
      const bool indexes_all = is_910b_ && (kernel == Command::ReduceScatter || kernel == Command::AllGather);
      return !indexes_all || ranks_ * count_ < kInt32Limit ||
             decline_unsupported("this kernel indexes fewer than 2^31 elements");
    }
    switch (kernel) {
      case Command::AllReduce:
        return !loops || check_loops(ceil_div(bytes_, ranks_), ranks_);
      case Command::ReduceScatter:
        return check_loops(bytes_, ranks_);
      case Command::ReduceScatterV:
        if (!loops) {
          return get_send_extent() <= kDataHalfBytes ||
                 decline_unsupported(
                     "a small reduce_scatter_v must lie within the first 16 MiB of its input");
        }
        if (find_max(call_.send_displs) >= kInt32Limit) {
          return decline_unsupported("a large reduce_scatter_v takes displacements below 2^31");
        }
        return check_loops(bytes_, ranks_);
      case Command::AllGather:
        if ((ranks_ - 1) * count_ >= kInt32Limit)
          return decline_unsupported("this kernel indexes fewer than 2^31 elements");
        [[fallthrough]];
      case Command::AllGatherV:
        return check_loops(bytes_, 1);
      case Command::Broadcast:
        return !loops || check_loops(bytes_, 1, kOnChipBytes);
      case Command::AllToAll:
        return !loops || ranks_ * bytes_ <= topology_.ccl_bytes ||
               decline_unsupported("a small all_to_all must fit in the CCL buffer");
      default:
        if ((is_910b_ || kernel == Command::AllToAllVC) && topology_.ccl_bytes < ranks_ * kBatchBytes) {
          return decline_unsupported("the CCL buffer must hold 95 KiB for each rank");
        }
        return check_loops(bytes_, ranks_);
    }
  }

  bool avoid_server_defects() {
    if (plan_.data_buffer != DataBuffer::Ccl) return true;
    if (call_.command == Command::Broadcast &&
        defects::has_idle_broadcast_block(bytes_, plan_.buffer_bytes, ranks_)) {
      return decline_unsupported(
          "the broadcast kernel hangs if its last pass over the CCL buffer leaves a block without data");
    }
    if (call_.command == Command::ReduceScatter && release_.has_unknown_reduce_scatter_threshold &&
        bytes_ <= 2 * MiB) {
      return decline_unsupported(
          "between 1 and 2 MiB, the builds of this release differ in the buffer that reduce_scatter expects");
    }
    if (call_.command == Command::AllReduce) {
      plan_.buffer_bytes = defects::choose_all_reduce_buffer_bytes(bytes_, topology_.ccl_bytes, ranks_);
      if (plan_.buffer_bytes != topology_.ccl_bytes) {
        plan_.deviation =
            "bufferSize is lower, because the kernel hangs if its last pass leaves a rank an empty slice";
      }
    }
    return true;
  }

  // Whether `bytes` can go through one of `parts` equal parts of the CCL buffer.
  bool check_loops(uint64_t bytes, uint32_t parts, uint64_t batch_bytes = kBatchBytes) const {
    return bytes <= kAlwaysLoopable ||
           bytes <= get_max_loop_bytes(topology_.ccl_bytes / parts, batch_bytes) ||
           decline_unsupported(
               "one launch moves at most 2.9 GiB per peer, and less through a small CCL buffer");
  }

  bool plan_cross_node() {
    const Command command = call_.command;
    if (command == Command::Broadcast) return plan_cross_node_broadcast();
    const bool exchanges =
        command != Command::AllReduce && command != Command::ReduceScatter && command != Command::AllGather;
    const bool tree = command == Command::AllReduce || deterministic_;
    auto min_blocks = static_cast<uint32_t>(ceil_div(ranks_, kPeersPerBlock));
    uint32_t blocks;
    if (exchanges || tree) {
      const uint32_t preferred = std::min(exchanges ? ranks_ + ranks_ % 2 : ranks_, hccl::kMaxBlocks);
      blocks = preferred <= cores_ ? preferred : cores_ / 2 * 2;
      min_blocks = std::max(min_blocks, 2u);
    } else {
      const uint32_t preferred = choose_group_count() * ranks_;
      blocks = preferred <= cores_ ? preferred : cores_ < ranks_ ? cores_ : cores_ / ranks_ * ranks_;
    }
    if (blocks < min_blocks) return decline_too_few_cores();
    if (deterministic_ && blocks < ranks_ &&
        release_.deterministic_kernels == DeterministicKernels::AdjacentFirst) {
      return decline_unsupported(
          "with fewer blocks than ranks, this release's deterministic kernels reduce in another order");
    }

    const DataBuffer buffer = !graph_ ? DataBuffer::Ccl : tree ? DataBuffer::Scratch : DataBuffer::Input;
    if (!graph_) {
      const uint64_t per_peer = command == Command::AllReduce ? ceil_div(bytes_, ranks_) : bytes_;
      const uint32_t parts =
          command == Command::AllGather ? 1 : ranks_ * (deterministic_ ? kTreePassDivisor : 1);
      if (!check_loops(per_peer, parts)) return false;
    }
    if (!exchanges)
      return accept(command, ArgsType::Simple, buffer, blocks, true) && avoid_cross_node_defects();
    if (command == Command::AllToAll) return accept(command, ArgsType::Server, buffer, blocks, true);
    return accept(Command::AllToAllV, ArgsType::SuperPod, buffer, blocks, true);
  }

  bool plan_cross_node_broadcast() {
    const uint32_t hccl_blocks = std::min(ranks_ - 1, cores_);
    const uint32_t blocks = hccl_blocks == ranks_ - 1 ? hccl_blocks : hccl_blocks / 2 * 2;
    if (cores_ < 2 || blocks * kPeersPerBlock < ranks_) return decline_too_few_cores();
    if (!graph_) {
      if (defects::overruns_broadcast_buffer(bytes_, topology_.ccl_bytes, ranks_)) {
        return decline_unsupported(
            "the cross-node broadcast kernel overruns a CCL buffer of under 190 KiB per receiver");
      }
      if (!check_loops(bytes_, 1, kOnChipBytes)) return false;
    }
    accept(Command::Broadcast, ArgsType::Simple, graph_ ? DataBuffer::Scratch : DataBuffer::Ccl, blocks,
           true);
    if (blocks != hccl_blocks) {
      plan_.deviation =
          "the block count is even, because otherwise the kernel's barrier at tag 1 skips or repeats peers";
    }
    return true;
  }

  bool avoid_cross_node_defects() {
    if (call_.command == Command::AllReduce) {
      const uint64_t min_bytes =
          defects::get_min_cross_node_all_reduce_bytes(ranks_, element_bytes(call_.type), deterministic_);
      if (plan_.buffer_bytes >= min_bytes) return true;
      if (!graph_)
        return decline_unsupported(
            "with this many ranks and so small a CCL buffer, the all_reduce kernel divides by zero");
      plan_.buffer_bytes = min_bytes;
      plan_.deviation = "the scratch buffer is larger, because the kernel would divide by zero";
    } else if (call_.command == Command::AllGather) {
      if (!graph_ && bytes_ > plan_.buffer_bytes && plan_.num_blocks < ranks_) {
        return decline_unsupported(
            "with fewer blocks than ranks, the cross-node all_gather kernel hangs on a share larger than the "
            "CCL buffer");
      }
    } else if (defects::overwrites_accumulator_slots(plan_.num_blocks, ranks_)) {
      plan_.num_blocks = ranks_;
      plan_.deviation =
          "there is one block per peer, because with 2 or 3 the kernel leaves flags on which a later "
          "all_reduce hangs";
    }
    if (release_.has_last_pass_race && !graph_ && plan_.num_blocks > ranks_ &&
        bytes_ > plan_.buffer_bytes / (call_.command == Command::AllGather ? 1 : ranks_)) {
      plan_.num_blocks = ranks_;
      plan_.deviation = "there is one block per peer, because on this release several race in the last pass";
    }
    return true;
  }

  uint32_t choose_group_count() const {
    if (ranks_ > 24 || bytes_ < 28 * KiB) return 1;
    if (ranks_ > 16 || bytes_ < 112 * KiB) return 2;
    return ranks_ > 12 ? 3 : 4;
  }

  bool accept(Command command, ArgsType args_type, DataBuffer buffer, uint32_t blocks, bool is_cross_node) {
    plan_ = {find_kernel(command, kernel_type_, args_type),
             blocks,
             buffer,
             get_buffer_bytes(buffer),
             is_cross_node,
             nullptr};
    if (kernel_type_ != call_.type) [[unlikely]] {
      plan_.deviation = "each element is sent as two uint32, because this release has no 8-byte kernels";
    }
    return true;
  }

  uint64_t get_buffer_bytes(DataBuffer buffer) const {
    switch (buffer) {
      case DataBuffer::Ccl:
        return topology_.ccl_bytes;
      case DataBuffer::Data:
        return hccl::kDataBufferBytes;
      case DataBuffer::Scratch:
        if (call_.command == Command::Broadcast) return bytes_;
        if (call_.command != Command::AllReduce) return 2 * ranks_ * bytes_;
        return 2 * bytes_ + (ranks_ + 1) * (ranks_ + 1) * element_bytes(call_.type);
      default:
        const uint64_t bytes = get_input_bytes();
        return bytes ? bytes : kEmptyInputBytes;
    }
  }

  uint64_t get_input_bytes() const {
    switch (call_.command) {
      case Command::ReduceScatter:
      case Command::AllToAll:
        return ranks_ * bytes_;
      case Command::AllToAllVC:
        return sum_matrix_row(call_, ranks_, topology_.rank) * element_bytes(call_.type);
      case Command::AllToAllV:
        return get_send_extent();
      default:
        return bytes_;
    }
  }

  // The end of the last range that this rank sends, in bytes.
  uint64_t get_send_extent() const {
    uint64_t end = 0;
    for (uint32_t peer = 0; peer < ranks_; ++peer) {
      end = std::max(end, call_.send_displs[peer] + call_.send_counts[peer]);
    }
    return end * element_bytes(call_.type);
  }

  const Topology& topology_;
  const Release& release_;
  const Collective& call_;
  Plan& plan_;
  Declined* const why_;
  const uint32_t ranks_;
  const uint32_t cores_;
  const bool is_910b_;
  const bool graph_;
  const bool deterministic_;
  hccl::DataType kernel_type_{};
  uint64_t count_ = 0;  // In elements of `kernel_type_`.
  uint64_t bytes_ = 0;
};

}  // namespace

[[gnu::flatten]] std::optional<Plan> plan(const Topology& topology, const Collective& collective,
                                          Declined* why) noexcept {
  std::optional<Plan> result(std::in_place);
  if (!Planner(topology, collective, *result, why).run()) result.reset();
  return result;
}

uint64_t get_max_bytes_per_peer(const Topology& topology) noexcept {
  return get_max_loop_bytes(topology.ccl_bytes / topology.ranks, kBatchBytes);
}

uint64_t sum_matrix_row(const Collective& collective, uint32_t ranks, uint32_t row) noexcept {
  const auto counts = collective.count_matrix.subspan(row * ranks, ranks);
  return std::accumulate(counts.begin(), counts.end(), uint64_t{0});
}

DeviceType parse_device_type(std::string_view soc_name) {
  // A bare "Ascend910B" is a first-generation 910.
  constexpr std::string_view k910B = "Ascend910B";
  if (soc_name.starts_with(k910B) && soc_name.size() > k910B.size()) return DeviceType::Ascend910B;
  if (soc_name.starts_with("Ascend910_93")) return DeviceType::Ascend910_93;
  throw_unsupported(
      "the AIV kernels run on Ascend 910B (Atlas A2) and 910_93 (Atlas A3), but this device is '", soc_name,
      "'");
}

}  // namespace aiv
