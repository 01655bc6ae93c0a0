// The bytes of its input and output that a launch accesses.
#pragma once

#include "launcher/planner.h"
#include "support/units.h"

namespace aiv {

struct ByteRange {
  uint64_t begin = 0;
  uint64_t end = 0;

  uint64_t bytes() const { return end - begin; }
  bool operator==(const ByteRange&) const = default;
};

struct AccessedRanges {
  AccessedRanges(const Collective& collective, const Topology& topology);

  ByteRange input;
  ByteRange output;
};

// Skips the gaps between the ranges that all_to_all_v receives, and merges adjacent ones.
template <typename Visit>
void for_each_written_range(const Collective& collective, const AccessedRanges& accessed, Visit visit) {
  if (collective.command != hccl::Command::AllToAllV) return visit(accessed.output);
  const uint64_t size = element_bytes(collective.type);
  ByteRange run;
  for (size_t peer = 0; peer < collective.recv_counts.size(); ++peer) {
    if (collective.recv_counts[peer] == 0) continue;
    if (const uint64_t begin = collective.recv_displs[peer] * size; begin != run.end) {
      visit(run);
      run = {begin, begin};
    }
    run.end += collective.recv_counts[peer] * size;
  }
  visit(run);
}

}  // namespace aiv
