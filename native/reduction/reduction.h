// Element-wise reductions that round in the element's own type after each step, as the device does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "hccl/types.h"

namespace aiv::reduction {

enum class Order : uint32_t {
  Ranks,         // ((x0 + x1) + x2) + ...
  AdjacentTree,  // The 910B's deterministic tree.
  HalvingTree,   // The 910_93's deterministic tree, from CANN 9.1.
};

// Calls `combine(target, source)` for each step of `order` over `slots` values. The result ends in slot 0.
template <typename Combine>
constexpr void for_each_step(Order order, uint32_t slots, Combine combine) {
  switch (order) {
    case Order::Ranks:
      for (uint32_t source = 1; source < slots; ++source) combine(0u, source);
      return;
    case Order::AdjacentTree:
      for (uint32_t stride = 1; stride < slots; stride *= 2) {
        for (uint32_t target = 0; target + stride < slots; target += 2 * stride)
          combine(target, target + stride);
      }
      return;
    case Order::HalvingTree:
      while (slots > 1) {
        uint32_t half = 1;
        while (2 * half < slots) half *= 2;
        for (uint32_t target = 0; target + half < slots; ++target) combine(target, target + half);
        slots = half;
      }
      return;
  }
}

// Reduces `count` elements of 1 to 768 sources into `out`, which may be one of them but may not otherwise
// overlap any. Supports every DataType with Sum, Prod, Max and Min, at any alignment. Integers wrap; Max and
// Min propagate a NaN. An element's bits depend on neither its position, the count nor the instruction set:
// a sum or product that is NaN is the positive quiet one, and Max and Min rank -0 below +0.
void reduce(std::byte* out, std::span<const std::byte* const> sources, uint64_t count, hccl::DataType type,
            hccl::ReduceOp op, Order order);

// As `reduce`, for the mean of a floating-point type. It adds the sources in order, in fp32 (fp64 for fp64),
// and rounds the quotient to `type`. The result is finite if every source is, even where the sum overflows.
void average(std::byte* out, std::span<const std::byte* const> sources, uint64_t count, hccl::DataType type);

struct Routines;

// Returns the routines of each instruction set that this CPU supports, the fastest last.
std::vector<const Routines*> list_supported_routines();

// What `reduce` and `average` run: initially the fastest. Tests select each in turn.
extern const Routines* active_routines;

}  // namespace aiv::reduction
