#include "communicator/calls/composer.h"

#include <algorithm>

namespace aiv {
namespace {

// Up to this size, each rank of a one-server all_reduce adds its peers' inputs in the order of their arrival.
constexpr uint64_t kMaxArrivalOrderBytes = 64 * KiB;

bool is_overlapping(const Array& first, const Array& second) {
  return first.data < second.data + second.bytes() && second.data < first.data + first.bytes();
}

// Returns whether the kernels allow the overlap of input and output. If not, the input is copied first.
bool is_in_place(const Call& call, const Topology& topology) {
  const Array &x = call.input, &out = call.output;
  switch (call.operation) {
    case Operation::AllReduce:
    case Operation::Broadcast:
      return x.data == out.data;
    case Operation::AllGather:
      return x.data == out.data + topology.rank * x.bytes();
    case Operation::ReduceScatter:
      return out.data == x.data + topology.rank * out.bytes() && !topology.deterministic;
    default:
      return false;
  }
}

}  // namespace

Composer::Composer(Executor& executor, Coordinator& coordinator)
    : executor_(executor),
      coordinator_(coordinator),
      rank_(executor.topology().rank),
      ranks_(executor.topology().ranks),
      max_bytes_per_peer_(ranks_ == 1 ? UINT64_MAX : get_max_bytes_per_peer(executor.topology())),
      send_counts_(ranks_),
      send_displs_(ranks_),
      recv_counts_(ranks_),
      recv_displs_(ranks_),
      sources_(ranks_) {}

void Composer::exchange_counts(Call& call) {
  reject_in_capture("a call that omits its receive counts");
  for (uint32_t peer = 0; peer < ranks_; ++peer) {
    send_counts_[peer] = call.operation == Operation::AllGatherV ? call.input.rows : call.send_counts[peer];
  }
  const auto buffer = [](std::vector<uint64_t>& counts) {
    return Buffer{reinterpret_cast<std::byte*>(counts.data())};
  };
  executor_.launch({.command = hccl::Command::AllToAll, .type = hccl::DataType::Uint64, .count = 1},
                   buffer(send_counts_), buffer(recv_counts_));
  std::ranges::copy(recv_counts_, call.recv_counts.resize(ranks_));
}

void Composer::perform(Call& call) {
  if (executor_.is_capturing()) validate_capturable(call);
  if (call.operation == Operation::Replay) return executor_.replay(*call.graph);
  if (call.operation == Operation::Barrier) return run_barrier();

  Buffer input = call.input;
  Scratch input_copy;
  const auto copy_input = [&] {
    reject_in_capture("a call whose input and output overlap");
    input_copy = allocate_scratch(call.input.bytes(), input.on_device);
    executor_.copy(input_copy, input, call.input.bytes());
    input = input_copy;
  };
  const bool overlaps = is_overlapping(call.input, call.output);
  if (overlaps && !is_in_place(call, executor_.topology())) copy_input();
  if (try_single_launch(call, input)) return;

  if (call.reduction != Reduction::None) return compose_reduction(call, input);
  if (overlaps && !input_copy.lease && call.operation == Operation::AllGather) copy_input();
  compose_from_exchange(call, input);
}

// HCCL's barrier is an all_reduce too. Some releases have no safe deterministic one.
void Composer::run_barrier() {
  int32_t token = 0;
  const Buffer buffer{reinterpret_cast<std::byte*>(&token)};
  if (executor_.try_launch({hccl::Command::AllReduce, hccl::DataType::Int32, hccl::ReduceOp::Sum, 0, 1},
                           buffer, buffer))
    return;
  executor_.launch({.command = hccl::Command::AllGather, .type = hccl::DataType::Uint32, .count = 1}, buffer,
                   {reinterpret_cast<std::byte*>(recv_counts_.data())});
}

// Returns false, having done nothing, if no kernel supports the call.
bool Composer::try_single_launch(const Call& call, Buffer input) {
  if (call.operation == Operation::AllToAllV) return false;
  const Element& element = *call.input.element;
  const uint64_t row = call.input.row_elements * element.transfer_count;
  const auto to_ranges = [&](const Counts& counts, const Counts& displs) {
    return [&](uint32_t peer) {
      return counts.empty() ? Range{} : Range{displs[peer] * row, counts[peer] * row};
    };
  };
  Collective collective{
      .command = {}, .type = element.transfer_dtype, .root = call.root, .count = call.input.rows * row};
  uint64_t element_count = collective.count;

  switch (call.operation) {
    case Operation::AllToAllVC:
      collective.command = hccl::Command::AllToAllVC;
      count_matrix_.resize(call.count_matrix.size());
      for (size_t pair = 0; pair < count_matrix_.size(); ++pair) {
        if (__builtin_mul_overflow(call.count_matrix[pair], row, &count_matrix_[pair])) return false;
      }
      collective.count_matrix = count_matrix_;
      collective.count = 0;
      element_count = 1;
      break;
    case Operation::ReduceScatterV:
    case Operation::AllGatherV:
      set_ranges(to_ranges(call.send_counts, call.send_displs),
                 to_ranges(call.recv_counts, call.recv_displs));
      if (call.operation == Operation::AllGatherV) {
        collective = {.command = hccl::Command::AllGatherV,
                      .type = element.transfer_dtype,
                      .recv_counts = recv_counts_,
                      .recv_displs = recv_displs_};
        element_count = recv_displs_.back() + recv_counts_.back();
      } else {
        collective = {.command = hccl::Command::ReduceScatterV,
                      .type = element.transfer_dtype,
                      .send_counts = send_counts_,
                      .send_displs = send_displs_};
      }
      break;
    case Operation::AllToAll:
    case Operation::ExchangeCounts:
      collective.command = hccl::Command::AllToAll;
      collective.count /= ranks_;
      break;
    case Operation::ReduceScatter:
      collective.command = hccl::Command::ReduceScatter;
      collective.count /= ranks_;
      break;
    case Operation::AllReduce:
      collective.command = hccl::Command::AllReduce;
      break;
    case Operation::AllGather:
    case Operation::Split:
      collective.command = hccl::Command::AllGather;
      break;
    default:
      collective.command = hccl::Command::Broadcast;
      break;
  }
  if (element_count == 0) return true;  // HCCL launches nothing for it either.

  if (call.reduction != Reduction::None) {
    if (!element.is_transfer_dtype || call.reduction == Reduction::Avg) return false;
    collective.op = static_cast<hccl::ReduceOp>(call.reduction);
  }
  if (call.operation == Operation::AllReduce) return try_all_reduce(collective, input, call.output);
  return executor_.try_launch(collective, input, call.output);
}

// As `Executor::try_launch`, but every rank gets the same bits, which on an NPU a small launch does not give.
bool Composer::try_all_reduce(const Collective& collective, Buffer input, Buffer output) {
  using enum hccl::DataType;
  const Topology& topology = executor_.topology();
  const bool ranks_may_differ =
      !executor_.device().kernels_address_host_memory && ranks_ > 2 && topology.servers == 1 &&
      !topology.deterministic &&
      (collective.type == Fp16 || collective.type == Bf16 || collective.type == Fp32) &&
      collective.count * element_bytes(collective.type) <= kMaxArrivalOrderBytes;
  if (ranks_may_differ && executor_.try_launch_deterministic(collective, input, output)) return true;
  if (!executor_.try_launch(collective, input, output)) return false;
  if (ranks_may_differ) broadcast_by_exchange(collective.type, output, collective.count, 0);
  return true;
}

// Every collective that only moves data is a case of all_to_all_v.
void Composer::compose_from_exchange(const Call& call, Buffer input) {
  const uint64_t row = call.input.row_elements * call.input.element->transfer_count;
  const uint64_t total = call.input.rows * row;
  const auto all = [&](uint32_t) { return Range{0, total}; };
  const auto sent = [&](uint32_t peer) {
    return Range{call.send_displs[peer] * row, call.send_counts[peer] * row};
  };
  const auto received = [&](uint32_t peer) {
    return Range{call.recv_displs[peer] * row, call.recv_counts[peer] * row};
  };

  switch (call.operation) {
    case Operation::AllToAllV:
    case Operation::AllToAllVC:
      set_ranges(sent, received);
      break;
    case Operation::AllGatherV:
      set_ranges(all, received);
      break;
    case Operation::AllGather:
    case Operation::Split:
      set_ranges(all, [&](uint32_t peer) { return Range{peer * total, total}; });
      break;
    case Operation::Broadcast:
      return broadcast_by_exchange(call.input.element->transfer_dtype, call.output, total, call.root);
    default: {
      const auto share = [&](uint32_t peer) { return Range{peer * (total / ranks_), total / ranks_}; };
      set_ranges(share, share);
    }
  }
  exchange_ranges(call.input.element->transfer_dtype, input, call.output);
}

void Composer::broadcast_by_exchange(hccl::DataType type, Buffer buffer, uint64_t count, uint32_t root) {
  set_ranges([&](uint32_t peer) { return Range{0, rank_ == root && peer != rank_ ? count : 0}; },
             [&](uint32_t peer) { return Range{0, peer == root && peer != rank_ ? count : 0}; });
  exchange_ranges(type, buffer, buffer);
}

// Runs an all_to_all_v of the ranges that were set. A message above the limit of one launch is split. Only
// its sender and receiver know its size, so the other ranks read from the descriptors how many empty launches
// to add.
void Composer::exchange_ranges(hccl::DataType type, Buffer input, Buffer output) {
  uint64_t max_sent = 0, max_received = 0;
  for (uint32_t peer = 0; peer < ranks_; ++peer) {
    if (send_counts_[peer] == 0) send_displs_[peer] = 0;
    if (recv_counts_[peer] == 0) recv_displs_[peer] = 0;
    max_sent = std::max(max_sent, send_counts_[peer]);
    max_received = std::max(max_received, recv_counts_[peer]);
  }
  if (max_sent == 0) input = {};
  if (max_received == 0) output = {};
  const Collective collective{.command = hccl::Command::AllToAllV,
                              .type = type,
                              .send_counts = send_counts_,
                              .send_displs = send_displs_,
                              .recv_counts = recv_counts_,
                              .recv_displs = recv_displs_};

  const uint64_t max_count = std::max(max_sent, max_received);
  if (max_count * element_bytes(type) <= max_bytes_per_peer_) {
    executor_.launch(collective, input, output);
    if (coordinator_.launch_count() == 1) return;
    std::ranges::fill(send_counts_, 0);
    std::ranges::fill(recv_counts_, 0);
    for (uint32_t launch = 1; launch < coordinator_.launch_count(); ++launch)
      executor_.launch(collective, {}, {});
    return;
  }

  reject_in_capture("a message that needs several launches");
  const uint64_t limit = max_bytes_per_peer_ / element_bytes(type);
  coordinator_.launch_count() = static_cast<uint32_t>(ceil_div(max_count, limit));
  std::vector<uint64_t> unsent = send_counts_, unreceived = recv_counts_;
  for (uint32_t launch = 0; launch < coordinator_.launch_count(); ++launch) {
    for (uint32_t peer = 0; peer < ranks_; ++peer) {
      unsent[peer] -= send_counts_[peer] = std::min(unsent[peer], limit);
      unreceived[peer] -= recv_counts_[peer] = std::min(unreceived[peer], limit);
    }
    executor_.launch(collective, input, output);
    for (uint32_t peer = 0; peer < ranks_; ++peer) {
      send_displs_[peer] += send_counts_[peer];
      recv_displs_[peer] += recv_counts_[peer];
    }
  }
}

void Composer::validate_capturable(const Call& call) const {
  if (!call.input.element || call.operation == Operation::ExchangeCounts)
    reject_in_capture(get_name(call.operation));
  for (const Array* array : {&call.input, &call.output}) {
    // torch.npu.graph also records the staging copies of NPU tensors.
    if (array->is_staged && !executor_.is_capturing_user_stream())
      reject_in_capture("an array that is not contiguous, or needs a staging buffer");
    if (!array->on_device && array->bytes() != 0 && !executor_.device().host_pool.share(array->data)) {
      reject_in_capture("an ordinary array: make x and out with comm.empty");
    }
  }
}

void Composer::reject_in_capture(const char* description) const {
  if (executor_.is_capturing()) throw_unsupported("a graph cannot capture ", description);
}

Composer::Scratch Composer::allocate_scratch(uint64_t bytes, bool on_device) const {
  Device& device = executor_.device();
  Pool::Lease lease = (on_device ? device.staging_pool : device.host_pool).allocate(bytes);
  return {{lease->data, on_device}, std::move(lease)};
}

}  // namespace aiv
