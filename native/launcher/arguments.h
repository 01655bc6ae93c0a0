// Fills a kernel's argument struct from a plan.
#pragma once

#include <cstddef>
#include <span>

#include "hccl/aiv_args.h"
#include "launcher/planner.h"

namespace aiv {

// All zero when stuck detection is off.
struct OpCounters {
  uint64_t head;
  uint64_t tail;
  uint64_t add_one;
};

// The device addresses of one launch, as this rank maps them.
struct Resources {
  uint64_t input;
  uint64_t output;
  std::span<const uint64_t> data;   // Each rank's buffer of the plan's kind.
  std::span<const uint64_t> flags;  // Each rank's FLAG buffer.
  uint64_t info_table;              // Lists those two per rank; read by cross-node plans only.
  OpCounters counters;
  int32_t tag;
};

// Everything that decides the argument bytes of a planned launch.
struct PlannedCall {
  const Topology& topology;
  const Collective& collective;
  const Plan& plan;
  const Resources& resources;
};

// The bytes are this thread's, and valid until it packs again. Padding and unused slots are zero.
std::span<std::byte> pack_arguments(const PlannedCall& call);

}  // namespace aiv
