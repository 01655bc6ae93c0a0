// Which overlaps of input and output a device algorithm tolerates.
#pragma once

#include "host_kernels/validation/algorithm.h"

namespace aiv::kernels {

// Mapped addresses, so the end does not wrap.
struct Range {
  uint64_t address;
  uint64_t bytes;

  bool overlaps(const Range& other) const {
    return std::max(address, other.address) < std::min(address + bytes, other.address + other.bytes);
  }
};

namespace overlap {

// The elements of one rank, in a buffer laid out by counts and displacements.
inline Range get_rank_range(uint64_t buffer, const uint64_t* counts, const uint64_t* displs, uint32_t rank,
                            uint64_t element_bytes) {
  return {buffer + displs[rank] * element_bytes, counts[rank] * element_bytes};
}

// Displacements can interleave two buffers so that no byte is both read and written.
inline bool is_interleaved(const Invocation& launch, const Settings& settings, const Extents& bytes) {
  const uint64_t size = settings.element_bytes;
  for (uint32_t to = 0; to < (launch.send_counts ? launch.ranks : 1); ++to) {
    const Range read = launch.send_counts
                           ? get_rank_range(settings.input, launch.send_counts, launch.send_displs, to, size)
                           : Range{settings.input, bytes.input};
    for (uint32_t from = 0; from < (launch.recv_counts ? launch.ranks : 1); ++from) {
      const Range written = launch.recv_counts ? get_rank_range(settings.output, launch.recv_counts,
                                                                launch.recv_displs, from, size)
                                               : Range{settings.output, bytes.output};
      if (read.overlaps(written)) return false;
    }
  }
  return true;
}

inline bool is_safely_in_place(const Invocation& launch, const Settings& settings, const Extents& bytes) {
  using enum hccl::Command;
  const bool on_910b = settings.device == hccl::DeviceType::Ascend910B;
  const uint64_t input = settings.input, output = settings.output;
  switch (launch.kernel.command) {
    case Broadcast:
      return true;
    case AllReduce:
      // There peers read the input while the output is being written.
      if (on_910b && !settings.op_base && !settings.deterministic && bytes.share <= kOnCoreBytes)
        return false;
      return output == input;
    case ReduceScatter:
      if (on_910b && settings.deterministic && bytes.input >= 1 * MiB) return false;
      return output == input + launch.rank * bytes.share;
    case AllGather:
      return input == output + launch.rank * bytes.share;
    case ReduceScatterV:
      return output == input + launch.send_displs[launch.rank] * settings.element_bytes;
    case AllGatherV:
      return input == output + launch.recv_displs[launch.rank] * settings.element_bytes;
    case AllToAll:
    case AllToAllV:
    case AllToAllVC:
      return false;
  }
  __builtin_unreachable();
}

}  // namespace overlap

inline void check_overlap(const Invocation& launch, const Settings& settings, const Extents& bytes) {
  if (launch.kernel.command == hccl::Command::Broadcast && settings.input != settings.output) {
    reject("input is ", Hex{settings.input}, " and output is ", Hex{settings.output},
           ", but a broadcast has one buffer");
  }
  if (Range{settings.input, bytes.input}.overlaps({settings.output, bytes.output}) &&
      !overlap::is_safely_in_place(launch, settings, bytes) &&
      !overlap::is_interleaved(launch, settings, bytes)) {
    reject("input (", bytes.input, " bytes at ", Hex{settings.input}, ") and output (", bytes.output,
           " bytes at ", Hex{settings.output}, ") overlap in a way that this kernel would corrupt");
  }
}

}  // namespace aiv::kernels
