#include "host_kernels/exchange/schedule.h"

#include <cstring>

#include "host_kernels/exchange/tuning.h"

namespace aiv::kernels {
namespace {

struct Span {
  uint64_t first;
  uint64_t count;
};

// The user's buffers, addressed in elements.
class Buffers {
 public:
  explicit Buffers(const Invocation& launch) : launch_(launch), size_(element_bytes(launch.kernel.type)) {}

  Source get_input(Span span) const { return slice(launch_.input, launch_.input_heap_offset, span); }
  Target get_output(Span span) const { return slice(launch_.output, launch_.output_heap_offset, span); }
  Source get_result(Span span) const {
    return slice<const std::byte>(launch_.output, launch_.output_heap_offset, span);
  }

 private:
  template <typename Byte>
  Extent<Byte> slice(Byte* base, uint64_t heap_offset, Span span) const {
    if (span.count == 0) return {nullptr, 0, mock::kNotShared};
    const uint64_t offset = span.first * size_;
    return {base + offset, span.count * size_,
            heap_offset == mock::kNotShared ? heap_offset : heap_offset + offset};
  }

  const Invocation& launch_;
  uint64_t size_;
};

bool post_all_reduce(const Invocation& launch, uint64_t index, Round& round) {
  const Buffers buffers(launch);
  const uint64_t size = element_bytes(launch.kernel.type);
  if (launch.count * size * (launch.ranks - 1) <= kMaxOneRoundAllReduceBytes) {
    const Span whole{0, launch.count};
    for (uint32_t peer = 0; peer < launch.ranks; ++peer)
      round.set_transfer(peer, buffers.get_input(whole), buffers.get_output(whole));
    round.post({.reduces = true, .replicates = true, .overwrites = launch.input == launch.output});
    return true;
  }

  // Segment by segment: each rank reduces one slice, and in the next round all gather the slices.
  const uint64_t segment = kAllReduceSliceBytes / size * launch.ranks;
  const uint64_t first = index / 2 * segment;
  const uint64_t length = std::min(segment, launch.count - first);
  const uint64_t share = round_up(ceil_div(length, launch.ranks), kCacheLineBytes);
  const auto slice = [&](uint32_t rank) {
    const uint64_t start = std::min(rank * share, length);
    return Span{first + start, std::min(share, length - start)};
  };
  const bool gathers = index % 2 == 1;
  const Span own = slice(launch.rank);
  for (uint32_t peer = 0; peer < launch.ranks; ++peer) {
    if (gathers) {
      round.set_transfer(peer, buffers.get_result(own), buffers.get_output(slice(peer)));
    } else {
      round.set_transfer(peer, buffers.get_input(slice(peer)), buffers.get_output(own));
    }
  }
  const bool is_last = gathers && first + length == launch.count;
  round.post({.reduces = !gathers, .replicates = gathers, .is_last = is_last});
  return is_last;
}

// A barrier is a round of empty messages. A sequence of three launches clears the flags in its second.
bool post_sync(const Invocation& launch, Round& round) {
  if (launch.kernel.release.sync_launch_count == 3 && launch.tag == 2) {
    std::memset(launch.flags[launch.rank].memory, 0, hccl::kLiveFlagBytes);
  }
  for (uint32_t peer = 0; peer < launch.ranks; ++peer) {
    round.set_transfer(peer, {nullptr, 0, mock::kNotShared}, {nullptr, 0, mock::kNotShared});
  }
  round.post({});
  return true;
}

}  // namespace

bool post_round(const Invocation& launch, uint64_t index, Round& round) {
  if (launch.kernel.is_sync()) [[unlikely]]
    return post_sync(launch, round);
  const Buffers buffers(launch);
  const uint32_t rank = launch.rank;
  const uint64_t count = launch.count;
  const auto post = [&](auto send, auto receive, bool replicates = false) {
    for (uint32_t peer = 0; peer < launch.ranks; ++peer) {
      round.set_transfer(peer, buffers.get_input(send(peer)), buffers.get_output(receive(peer)));
    }
    round.post({.reduces = launch.op != hccl::ReduceOp::Reserved, .replicates = replicates});
    return true;
  };
  const auto always = [](uint64_t elements) { return [=](uint32_t) { return Span{0, elements}; }; };
  const auto replicate = [&](uint64_t elements, auto receive) {
    return post(always(elements), receive, true);
  };
  const auto equal_share = [&](uint32_t peer) { return Span{peer * count, count}; };
  const auto sent = [&](uint32_t peer) { return Span{launch.send_displs[peer], launch.send_counts[peer]}; };
  const auto received = [&](uint32_t peer) {
    return Span{launch.recv_displs[peer], launch.recv_counts[peer]};
  };
  const auto packed = [](const uint64_t* counts, uint64_t stride) {
    return [=, next = uint64_t{0}](uint32_t peer) mutable {
      const Span span{next, counts[peer * stride]};
      next += span.count;
      return span;
    };
  };

  switch (launch.kernel.command) {
    case hccl::Command::AllReduce:
      return post_all_reduce(launch, index, round);
    case hccl::Command::ReduceScatter:
      return post(equal_share, always(count));
    case hccl::Command::ReduceScatterV:
      return post(sent, always(launch.send_counts[rank]));
    case hccl::Command::AllGather:
      return replicate(count, equal_share);
    case hccl::Command::AllGatherV:
      return replicate(launch.recv_counts[rank], received);
    case hccl::Command::Broadcast:
      return replicate(rank == launch.root ? count : 0,
                       [&](uint32_t peer) { return Span{0, peer == launch.root ? count : 0}; });
    case hccl::Command::AllToAll:
      return post(equal_share, equal_share);
    case hccl::Command::AllToAllV:
      return post(sent, received);
    case hccl::Command::AllToAllVC:
      return post(packed(launch.count_matrix + rank * launch.ranks, 1),
                  packed(launch.count_matrix + rank, launch.ranks));
  }
  __builtin_unreachable();
}

}  // namespace aiv::kernels
