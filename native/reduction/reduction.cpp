#include "reduction/reduction.h"

#include <algorithm>
#include <cstring>

#include "hccl/aiv_args.h"
#include "reduction/float_mode.h"
#include "reduction/routines.h"
#include "support/error.h"
#include "support/units.h"

namespace aiv::reduction {
namespace {

// Walks a tree over one block at a time, so that the partial results stay in the first-level cache.
[[gnu::noinline]] void reduce_tree(Routine routine, std::byte* out, std::span<const std::byte* const> sources,
                                   uint64_t bytes, Order order) {
  constexpr uint64_t kLineBytes = 64;
  alignas(kLineBytes) std::byte partials[hccl::kMaxSuperPodRanks * kLineBytes];
  const std::byte* slots[hccl::kMaxSuperPodRanks];
  const uint64_t block_bytes = round_down(sizeof partials / sources.size(), kLineBytes);

  for (uint64_t offset = 0; offset < bytes; offset += block_bytes) {
    for (size_t slot = 0; slot < sources.size(); ++slot) slots[slot] = sources[slot] + offset;
    size_t remaining_steps = sources.size() - 1;
    for_each_step(order, sources.size(), [&](uint32_t target, uint32_t source) {
      // Only the last step writes `out`, which may be a source that an earlier one has yet to read.
      std::byte* result = --remaining_steps == 0 ? out + offset : partials + target * block_bytes;
      const std::byte* const pair[] = {slots[target], slots[source]};
      routine(result, pair, 2, std::min(block_bytes, bytes - offset));
      slots[target] = result;
    });
  }
}

const Routines::OfType& get_routines(hccl::DataType type) {
  return active_routines->of_type[static_cast<uint32_t>(type)];
}

}  // namespace

std::vector<const Routines*> list_supported_routines() {
  std::vector supported{&kBaseline};
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("f16c")) return supported;
  supported.push_back(&kAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    supported.push_back(&kAvx512);
  }
#endif
  return supported;
}

const Routines* active_routines = list_supported_routines().back();

void reduce(std::byte* out, std::span<const std::byte* const> sources, uint64_t count, hccl::DataType type,
            hccl::ReduceOp op, Order order) {
  const uint64_t bytes = count * element_bytes(type);
  if (sources.size() == 1) {
    if (bytes > 0 && out != sources[0]) std::memcpy(out, sources[0], bytes);
    return;
  }
  const StandardFloatMode mode;
  const Routine routine = get_routines(type).reduce[static_cast<uint32_t>(op)];
  if (order == Order::Ranks || sources.size() == 2) {
    routine(out, sources.data(), sources.size(), bytes);
  } else {
    reduce_tree(routine, out, sources, bytes, order);
  }
}

void average(std::byte* out, std::span<const std::byte* const> sources, uint64_t count, hccl::DataType type) {
  if (sources.size() == 1) return reduce(out, sources, count, type, hccl::ReduceOp::Sum, Order::Ranks);
  const Routine routine = get_routines(type).average;
  if (!routine)
    throw_bad_type("average needs a floating-point type, not HcclDataType ", static_cast<uint32_t>(type));
  const StandardFloatMode mode;
  routine(out, sources.data(), sources.size(), count * element_bytes(type));
}

}  // namespace aiv::reduction
