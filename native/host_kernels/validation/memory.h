// Maps every address that a device would access, and rejects those that are not mapped.
#pragma once

#include "host_kernels/validation/hazards.h"
#include "host_kernels/validation/overlap.h"

namespace aiv::kernels {
namespace memory_map {

inline std::byte* find_device_memory(mock::KernelCall& call, const Range& range) {
  return call.services->device_memory(&call, range.address, range.bytes);
}

template <typename... Name>
std::byte* require_mapped(mock::KernelCall& call, const Range& range, Name... name) {
  std::byte* memory = find_device_memory(call, range);
  if (memory == nullptr) {
    reject(name..., " is ", Hex{range.address}, ", where ", range.bytes,
           " bytes of device memory are not mapped");
  }
  return memory;
}

// Lookups are most of the cost of validation. Buffers within one allocation need only one, of their bounding
// range.
class BoundingRange {
 public:
  template <typename... Ranges>
  explicit BoundingRange(mock::KernelCall& call, const Ranges&... ranges) : call_(call) {
    start_ = std::min({ranges.address...});
    const bool wraps = ((ranges.address + ranges.bytes < ranges.address) || ...);
    memory_ = wraps
                  ? nullptr
                  : find_device_memory(call, {start_, std::max({ranges.address + ranges.bytes...}) - start_});
  }

  bool is_mapped() const { return memory_ != nullptr; }

  // `range` is one of the constructor's.
  template <typename... Name>
  std::byte* require_mapped(const Range& range, Name... name) const {
    if (memory_ != nullptr) [[likely]]
      return memory_ + (range.address - start_);
    return memory_map::require_mapped(call_, range, name...);
  }

 private:
  mock::KernelCall& call_;
  uint64_t start_;
  std::byte* memory_;
};

// Holds each rank's data buffer and FLAG alternately.
inline const uint64_t* map_info_table(mock::KernelCall& call, const Invocation& launch,
                                      const Settings& settings) {
  const uint64_t address = settings.buffers_out[1];
  if (address % alignof(uint64_t) != 0) reject("the INFO table is at ", Hex{address}, ", not aligned to 8");
  // A device reads two entries at a time, so it runs one past the end.
  const Range range{address, (launch.ranks + 1) * 2 * sizeof(uint64_t)};
  const auto* table =
      reinterpret_cast<const uint64_t*>(require_mapped(call, range, "buffersOut[1], the INFO table,"));
  const uint64_t* own = table + 2 * launch.rank;
  if ((own[0] != settings.buffers_in[0] && !launch.kernel.is_sync()) || own[1] != settings.buffers_out[0]) {
    reject("buffersIn[0] and buffersOut[0] are ", Hex{settings.buffers_in[0]}, " and ",
           Hex{settings.buffers_out[0]}, ", but the INFO table gives this rank ", Hex{own[0]}, " and ",
           Hex{own[1]});
  }
  return table;
}

// How much of a peer's input this rank is known to read. Even a rank that sends nothing provides a buffer.
inline uint64_t get_peer_input_bytes(const Invocation& launch, const Settings& settings, const Extents& bytes,
                                     uint32_t peer) {
  uint64_t elements = 0;
  if (launch.recv_counts) {
    elements = launch.recv_counts[peer];
  } else if (launch.count_matrix) {
    for (uint32_t to = 0; to <= launch.rank; ++to) elements += launch.count_matrix[peer * launch.ranks + to];
  } else {
    return std::max<uint64_t>(bytes.input, 1);
  }
  return std::max<uint64_t>(elements * settings.element_bytes, 1);
}

inline void check_disjoint(const Range& user, const char* name, const Range& buffer,
                           const char* buffer_name) {
  if (user.overlaps(buffer)) {
    reject(name, " (", user.bytes, " bytes at ", Hex{user.address}, ") overlaps this rank's ", buffer_name,
           " at ", Hex{buffer.address});
  }
}

}  // namespace memory_map

inline void map_user_buffers(mock::KernelCall& call, Invocation& launch, const Settings& settings,
                             const Extents& bytes) {
  const auto map = [&](const char* name, const Range& range, bool writable, uint64_t& heap_offset) {
    heap_offset = mock::kNotShared;
    if (range.bytes == 0) return static_cast<std::byte*>(nullptr);
    std::byte* memory = call.services->user_memory(&call, range.address, range.bytes, writable, &heap_offset);
    if (memory == nullptr) {
      reject(name, " is ", Hex{range.address}, ", where a kernel cannot ", writable ? "write " : "read ",
             range.bytes, " bytes");
    }
    return memory;
  };
  const bool only_sends = launch.kernel.command == hccl::Command::Broadcast && launch.rank == launch.root;
  launch.input = map("input", {settings.input, bytes.input}, false, launch.input_heap_offset);
  launch.output = map("output", {settings.output, bytes.output}, !only_sends, launch.output_heap_offset);
}

inline void map_rank_buffers(mock::KernelCall& call, Invocation& launch, const Settings& settings,
                             const Extents& bytes, Staging staging) {
  const uint64_t* const table =
      settings.cross_node ? memory_map::map_info_table(call, launch, settings) : nullptr;
  const auto data_address = [&](uint32_t rank) {
    return table ? table[2 * rank] : settings.buffers_in[rank];
  };
  const auto flag_range = [&](uint32_t rank) {
    return Range{table ? table[2 * rank + 1] : settings.buffers_out[rank], hccl::kFlagBufferBytes};
  };
  const char* const data_name = table ? "the INFO table's data buffer[" : "buffersIn[";
  const char* const flag_name = table ? "the INFO table's FLAG[" : "buffersOut[";
  const Range own_flags = flag_range(launch.rank);
  const uint64_t data_bytes = staging == Staging::None ? 0 : get_accessed_buffer_bytes(launch, settings);
  const Range own_data{data_address(launch.rank), data_bytes};

  for (uint32_t rank = 0; rank < launch.ranks; ++rank) {
    const Range flags = flag_range(rank);
    Range data{data_address(rank), data_bytes};
    if (staging == Staging::Input)
      data.bytes = memory_map::get_peer_input_bytes(launch, settings, bytes, rank);
    const memory_map::BoundingRange bounds(call, data, flags);
    // Host kernels never access the data buffer, so it need not be mapped under an address-space limit.
    if (!bounds.is_mapped() && data.bytes != 0 &&
        !call.services->is_device_memory(&call, data.address, data.bytes)) {
      bounds.require_mapped(data, data_name, rank, "]");
    }
    launch.flags[rank] = {flags.address, bounds.require_mapped(flags, flag_name, rank, "]")};
    if (flags.address % 64 != 0) reject(flag_name, rank, "] is ", Hex{flags.address}, ", not aligned to 64");
    if (flags.overlaps(data)) {
      reject(flag_name, rank, "] is ", Hex{flags.address}, ", which overlaps the ", data.bytes,
             " bytes of that rank's data buffer at ", Hex{data.address});
    }
    if (rank != launch.rank && flags.overlaps(own_flags)) {
      reject(flag_name, rank, "] is ", Hex{flags.address}, ", which overlaps this rank's own FLAG");
    }
  }

  const Range input{settings.input, bytes.input}, output{settings.output, bytes.output};
  memory_map::check_disjoint(input, "input", own_flags, "FLAG");
  memory_map::check_disjoint(output, "output", own_flags, "FLAG");
  if (staging != Staging::Input) {
    memory_map::check_disjoint(input, "input", own_data, "data buffer");
    memory_map::check_disjoint(output, "output", own_data, "data buffer");
  } else if (input.bytes > 0 && own_data.address != input.address) {
    reject(data_name, launch.rank, "] is ", Hex{own_data.address},
           ", but peers read this launch's input, at ", Hex{input.address});
  }
}

inline void map_counters(mock::KernelCall& call, Invocation& launch, const Settings& settings,
                         const Extents& bytes) {
  launch.head_counter = launch.tail_counter = nullptr;
  launch.counter_step = 0;
  // The device's small one-server broadcast never counts.
  const bool skips = launch.kernel.command == hccl::Command::Broadcast && !settings.cross_node &&
                     bytes.share <= kOnCoreBytes;
  if (!settings.counters_on || skips) return;

  const auto cell = [](uint64_t address) { return Range{address, sizeof(int32_t)}; };
  const memory_map::BoundingRange bounds(call, cell(settings.head_counter), cell(settings.tail_counter),
                                         cell(settings.add_one));
  const auto map = [&](uint64_t address, const char* name) {
    if (address % alignof(int32_t) != 0) reject(name, " is ", Hex{address}, ", not aligned to 4");
    return reinterpret_cast<int32_t*>(bounds.require_mapped(cell(address), name));
  };
  launch.head_counter = map(settings.head_counter, "headCounterAddr");
  launch.tail_counter = map(settings.tail_counter, "tailCounterAddr");
  launch.counter_step = *map(settings.add_one, "addOneAddr");
}

}  // namespace aiv::kernels
