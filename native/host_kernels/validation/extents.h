// Checks a launch's counts, and computes the byte ranges that they address.
#pragma once

#include <algorithm>

#include "host_kernels/validation/decode.h"

namespace aiv::kernels {

// In bytes.
struct Extents {
  uint64_t input;
  uint64_t output;
  uint64_t share;  // What the kernels' thresholds apply to: `len`, or the largest count.
};

namespace extents {

// Past any address space, and far from overflowing.
inline constexpr uint64_t kMaxDisplacement = uint64_t{1} << 56;

// In elements.
struct DisplacementBounds {
  uint64_t end;
  uint64_t largest_count;
  bool ascending;  // Each range starts after those before it, so none overlap.
};

inline DisplacementBounds compute_bounds(const char* side, const uint64_t* counts, const uint64_t* displs,
                                         uint32_t ranks) {
  DisplacementBounds bounds{0, 0, true};
  for (uint32_t rank = 0; rank < ranks; ++rank) {
    const uint64_t count = counts[rank], displ = displs[rank];
    if (count > hccl::kMaxCount) reject(side, "Counts[", rank, "] is ", count, ", past ", hccl::kMaxCount);
    if (displ > kMaxDisplacement) reject(side, "Displs[", rank, "] is ", displ, ", past any buffer");
    if (count == 0) continue;
    bounds.ascending &= displ >= bounds.end;
    bounds.end = std::max(bounds.end, displ + count);
    bounds.largest_count = std::max(bounds.largest_count, count);
  }
  return bounds;
}

[[gnu::noinline]] inline void check_receives_disjoint(const Invocation& launch) {
  const uint64_t *counts = launch.recv_counts, *displs = launch.recv_displs;
  for (uint32_t a = 0; a < launch.ranks; ++a) {
    for (uint32_t b = a + 1; b < launch.ranks; ++b) {
      if (std::max(displs[a], displs[b]) < std::min(displs[a] + counts[a], displs[b] + counts[b])) {
        reject("recvDispls[", a, "] is ", displs[a], " and recvDispls[", b, "] is ", displs[b], ", so their ",
               counts[a], " and ", counts[b], " elements overlap");
      }
    }
  }
}

inline void check_max_count(const Settings& settings, uint64_t expected, const char* meaning) {
  if (settings.max_count != expected) {
    reject("maxCount is ", settings.max_count, ", but the largest ", meaning, " is ", expected);
  }
}

inline Extents measure_vectors(const Invocation& launch, const Settings& settings) {
  DisplacementBounds sent{}, received{};
  if (launch.send_counts) sent = compute_bounds("send", launch.send_counts, launch.send_displs, launch.ranks);
  if (launch.recv_counts) {
    received = compute_bounds("recv", launch.recv_counts, launch.recv_displs, launch.ranks);
    if (!received.ascending) check_receives_disjoint(launch);
  }
  const uint64_t largest = std::max(sent.largest_count, received.largest_count);
  const uint32_t own = launch.rank;
  if (launch.send_counts && launch.recv_counts) {
    if (launch.send_counts[own] != launch.recv_counts[own]) {
      reject("sendCounts[", own, "] is ", launch.send_counts[own], ", but this rank's own recvCounts[", own,
             "] is ", launch.recv_counts[own]);
    }
    return {sent.end, received.end, largest};
  }
  check_max_count(settings, largest, "count");
  if (launch.send_counts) return {sent.end, launch.send_counts[own], largest};
  return {launch.recv_counts[own], received.end, largest};
}

inline Extents measure_matrix(const Invocation& launch, const Settings& settings) {
  Extents elements{};
  uint64_t largest_row = 0;
  for (uint32_t from = 0; from < launch.ranks; ++from) {
    const uint64_t* row = launch.count_matrix + from * launch.ranks;
    uint64_t row_sum = 0;
    for (uint32_t to = 0; to < launch.ranks; ++to) {
      if (row[to] > hccl::kMaxCount) {
        reject("sendCountMatrix[", from * launch.ranks + to, "] is ", row[to], ", past ", hccl::kMaxCount);
      }
      row_sum += row[to];
      elements.share = std::max(elements.share, row[to]);
    }
    if (from == launch.rank) elements.input = row_sum;
    elements.output += row[launch.rank];
    largest_row = std::max(largest_row, row_sum);
  }
  check_max_count(settings, largest_row, "row sum");
  return elements;
}

inline Extents measure_count(const Invocation& launch) {
  using enum hccl::Command;
  const hccl::Command command = launch.kernel.command;
  const uint64_t one = launch.count, all = one * launch.ranks;
  if (one > hccl::kMaxCount) reject("len is ", one, ", past ", hccl::kMaxCount);
  return {command == ReduceScatter || command == AllToAll ? all : one,
          command == AllGather || command == AllToAll ? all : one, one};
}

}  // namespace extents

// Also sets `launch.count`.
inline Extents measure_extents(Invocation& launch, const Settings& settings) {
  const bool has_vectors = launch.send_counts || launch.recv_counts;
  launch.count = has_vectors || launch.count_matrix ? 0 : settings.len;
  const Extents elements = has_vectors           ? extents::measure_vectors(launch, settings)
                           : launch.count_matrix ? extents::measure_matrix(launch, settings)
                                                 : extents::measure_count(launch);
  const uint64_t size = settings.element_bytes;
  return {elements.input * size, elements.output * size, elements.share * size};
}

}  // namespace aiv::kernels
