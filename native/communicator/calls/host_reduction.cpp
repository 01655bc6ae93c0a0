// Reductions that no single launch supports. Where no kernel can do the arithmetic, all_to_all_v brings each
// rank its slice of every peer's input, and the host reduces the slices in the order that a kernel would.
#include <algorithm>

#include "communicator/calls/composer.h"

namespace aiv {
namespace {

// The largest deterministic all_reduce launch on the 910B.
constexpr uint64_t kMaxLaunchBytes = 8 * MiB;

// What a rank receives before it reduces. On the mock that should stay in cache; on an NPU it should amortize
// a launch and two copies.
constexpr uint64_t kCachedChunkBytes = 512 * KiB;
constexpr uint64_t kStagedChunkBytes = 16 * MiB;
constexpr uint64_t kMinSliceBytes = 16 * KiB;

// Up to this many bytes received, every rank reduces all elements of an all_reduce itself, after one launch.
constexpr uint64_t kMaxOneLaunchBytes = 32 * KiB;

constexpr uint64_t kCacheLineBytes = 64;

reduction::Order get_order(const Topology& topology) {
  if (!topology.deterministic) return reduction::Order::Ranks;
  return reduces_adjacent_first(topology) ? reduction::Order::AdjacentTree : reduction::Order::HalvingTree;
}

}  // namespace

void Composer::compose_reduction(Call& call, Buffer input) {
  reject_in_capture(call.reduction == Reduction::Avg ? "an average"
                                                     : "a reduction that no single kernel supports");
  if (call.operation != Operation::AllReduce) return reduce_scatter_on_host(call, input);

  const Element& element = *call.input.element;
  const uint64_t count = call.input.elements();
  uint64_t done = 0;
  if (element.is_transfer_dtype && call.reduction != Reduction::Avg && call.input.bytes() > kMaxLaunchBytes) {
    Collective chunk{hccl::Command::AllReduce, element.transfer_dtype,
                     static_cast<hccl::ReduceOp>(call.reduction)};
    for (; done < count; done += chunk.count) {
      chunk.count = std::min(kMaxLaunchBytes / element.bytes, count - done);
      if (!try_all_reduce(chunk, input + done * element.bytes, call.output + done * element.bytes)) break;
    }
  }
  if (done < count)
    all_reduce_on_host(call, input + done * element.bytes, call.output + done * element.bytes, count - done);
}

// Returns the most elements that a rank receives from one peer before it reduces them.
uint64_t Composer::get_slice_capacity(const Element& element) const {
  const uint64_t chunk_bytes =
      executor_.device().kernels_address_host_memory ? kCachedChunkBytes : kStagedChunkBytes;
  return std::max(chunk_bytes / ranks_, kMinSliceBytes) / element.bytes;
}

void Composer::all_reduce_on_host(Call& call, Buffer input, Buffer output, uint64_t count) {
  const Element& element = *call.input.element;
  if (const uint64_t bytes = count * element.bytes; bytes * (ranks_ - 1) <= kMaxOneLaunchBytes) {
    return reduce_slices(call, input, [&](uint32_t) { return Range{0, count}; }, output);
  }

  const uint64_t capacity = get_slice_capacity(element);
  for (uint64_t first = 0; first < count; first += capacity * ranks_) {
    const uint64_t chunk_count = std::min(capacity * ranks_, count - first);
    const uint64_t slice_count = ceil_div(chunk_count, ranks_);
    const auto get_slice = [&](uint32_t peer, uint64_t scale = 1) {
      const uint64_t start = std::min(peer * slice_count, chunk_count);
      return Range{start * scale, std::min(slice_count, chunk_count - start) * scale};
    };
    const Buffer chunk = output + first * element.bytes;
    reduce_slices(call, input + first * element.bytes, get_slice,
                  chunk + get_slice(rank_).first * element.bytes);
    // An all_gather in place: the range that is sent and those that are received are disjoint.
    set_ranges(
        [&](uint32_t peer) { return peer == rank_ ? Range{} : get_slice(rank_, element.transfer_count); },
        [&](uint32_t peer) { return peer == rank_ ? Range{} : get_slice(peer, element.transfer_count); });
    exchange_ranges(element.transfer_dtype, chunk, chunk);
  }
}

void Composer::reduce_scatter_on_host(Call& call, Buffer input) {
  const Element& element = *call.input.element;
  const auto get_block = [&](uint32_t peer) {
    const uint64_t row = call.input.row_elements;
    if (call.operation == Operation::ReduceScatterV)
      return Range{call.send_displs[peer] * row, call.send_counts[peer] * row};
    const uint64_t count = call.input.elements() / ranks_;
    return Range{peer * count, count};
  };
  uint64_t max_count = 0;
  for (uint32_t peer = 0; peer < ranks_; ++peer) max_count = std::max(max_count, get_block(peer).count);
  const uint64_t capacity = get_slice_capacity(element);

  // Each launch reads slices from all over the input, so staging per launch would copy most of it every time.
  Scratch staged_input;
  if (max_count > capacity && !input.on_device && !executor_.device().kernels_address_host_memory) {
    staged_input = allocate_scratch(call.input.bytes(), true);
    executor_.copy(staged_input, input, call.input.bytes());
    input = staged_input;
  }
  for (uint64_t done = 0; done < max_count; done += capacity) {
    const auto get_slice = [&](uint32_t peer) {
      const Range block = get_block(peer);
      const uint64_t skipped = std::min(done, block.count);
      return Range{block.first + skipped, std::min(capacity, block.count - skipped)};
    };
    reduce_slices(call, input, get_slice,
                  call.output + std::min(done, get_block(rank_).count) * element.bytes);
  }
}

// On the mock this is private memory, into which this rank copies. Peers would write pooled memory directly,
// and moving those cache lines to this core and back costs more than the copy.
Composer::Scratch Composer::get_receive_buffer(uint64_t bytes) {
  if (!executor_.device().kernels_address_host_memory) return allocate_scratch(bytes);
  receive_buffer_.resize(std::max<size_t>(receive_buffer_.size(), bytes + kCacheLineBytes));
  std::byte* const data = receive_buffer_.data();
  return {{data + -reinterpret_cast<uintptr_t>(data) % kCacheLineBytes}, nullptr};
}

// Reduces `get_slice(rank)` of every rank's input into that rank's `output`.
template <typename Slice>
void Composer::reduce_slices(Call& call, Buffer input, Slice get_slice, Buffer output) {
  const Element& element = *call.input.element;
  const Range local = get_slice(rank_);
  const uint64_t bytes = local.count * element.bytes;
  const auto is_transferred = [&](uint32_t peer) { return peer != rank_ || input.on_device; };

  const Scratch received = get_receive_buffer(bytes * ranks_);
  // The input starts at the first slice, so that a staging buffer need not reach back to element 0.
  const uint64_t start = get_slice(0).first;
  set_ranges(
      [&](uint32_t peer) {
        const Range sent = get_slice(peer);
        return Range{(sent.first - start) * element.transfer_count,
                     is_transferred(peer) ? sent.count * element.transfer_count : 0};
      },
      [&](uint32_t peer) {
        const uint64_t length = local.count * element.transfer_count;
        return Range{peer * length, is_transferred(peer) ? length : 0};
      });
  exchange_ranges(element.transfer_dtype, input + start * element.bytes, received);
  if (local.count == 0) return;

  for (uint32_t peer = 0; peer < ranks_; ++peer) {
    sources_[peer] =
        is_transferred(peer) ? received.data + peer * bytes : input.data + local.first * element.bytes;
  }
  reduce_sources(call, output.on_device ? received.data : output.data, local.count);
  if (output.on_device) executor_.copy(output, received, bytes);
}

void Composer::reduce_sources(Call& call, std::byte* out, uint64_t count) {
  const Element& element = *call.input.element;
  const reduction::Order order = get_order(executor_.topology());
  if (call.reduction == Reduction::Avg && element.component_dtype) {
    const uint64_t component_count = count * element.bytes / element_bytes(*element.component_dtype);
    reduction::average(out, sources_, component_count, *element.component_dtype);
  } else if (call.reduction != Reduction::Avg && element.is_transfer_dtype) {
    reduction::reduce(out, sources_, count, element.transfer_dtype,
                      static_cast<hccl::ReduceOp>(call.reduction), order);
  } else {
    call.reduce_on_host(out, sources_, count, order);
  }
}

}  // namespace aiv
