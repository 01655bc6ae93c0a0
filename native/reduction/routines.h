// The loops that are compiled once per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>

#include "hccl/types.h"

namespace aiv::reduction {

// out = ((x0 op x1) op x2) op ..., over two or more sources.
using Routine = void (*)(std::byte* out, const std::byte* const* sources, size_t source_count,
                         uint64_t bytes);

struct Routines {
  const char* instruction_set;
  struct OfType {
    Routine reduce[4];  // Indexed by ReduceOp.
    Routine average;    // Null for integers.
  } of_type[std::size(hccl::kElementBytes)];
};

extern const Routines kBaseline;
#ifdef __x86_64__
extern const Routines kAvx2;
extern const Routines kAvx512;
#endif

}  // namespace aiv::reduction
