#include "communicator/device/accessed_ranges.h"

#include <algorithm>

namespace aiv {

AccessedRanges::AccessedRanges(const Collective& collective, const Topology& topology) {
  const uint64_t size = element_bytes(collective.type);
  const uint32_t rank = topology.rank, ranks = topology.ranks;
  const auto get_prefix = [&](uint64_t count) { return ByteRange{0, count * size}; };
  const auto get_bounding_range = [&](std::span<const uint64_t> counts, std::span<const uint64_t> displs) {
    ByteRange range{UINT64_MAX, 0};
    for (uint32_t peer = 0; peer < ranks; ++peer) {
      if (counts[peer] == 0) continue;
      range = {std::min(range.begin, displs[peer] * size),
               std::max(range.end, (displs[peer] + counts[peer]) * size)};
    }
    return range.end == 0 ? ByteRange{} : range;
  };

  input = output = get_prefix(collective.count);
  switch (collective.command) {
    case hccl::Command::AllReduce:
    case hccl::Command::Broadcast:
      break;
    case hccl::Command::AllGather:
      output.end *= ranks;
      break;
    case hccl::Command::ReduceScatter:
      input.end *= ranks;
      break;
    case hccl::Command::AllToAll:
      input = output = get_prefix(collective.count * ranks);
      break;
    case hccl::Command::AllGatherV:
      input = get_prefix(collective.recv_counts[rank]);
      output = get_bounding_range(collective.recv_counts, collective.recv_displs);
      break;
    case hccl::Command::ReduceScatterV:
      input = get_bounding_range(collective.send_counts, collective.send_displs);
      output = get_prefix(collective.send_counts[rank]);
      break;
    case hccl::Command::AllToAllV:
      input = get_bounding_range(collective.send_counts, collective.send_displs);
      output = get_bounding_range(collective.recv_counts, collective.recv_displs);
      break;
    case hccl::Command::AllToAllVC:
      for (uint32_t peer = 0; peer < ranks; ++peer) {
        input.end += collective.count_matrix[rank * ranks + peer] * size;
        output.end += collective.count_matrix[peer * ranks + rank] * size;
      }
      break;
  }
}

}  // namespace aiv
