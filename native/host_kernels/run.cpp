#include "host_kernels/run.h"

#include <new>

#include "host_kernels/exchange/schedule.h"

namespace aiv::kernels {
namespace {

// What a kernel keeps between calls.
struct Progress {
  uint64_t round_index;
  bool in_last_round;
  Invocation launch;
  alignas(Round) std::byte round[sizeof(Round)];  // Constructed once the launch is validated.
};
static_assert(sizeof(Progress) <= mock::kScratchBytes);

// A device's counters wrap, and all the streams of a device share them.
void add_to_counter(int32_t* counter, int32_t step) {
  if (counter) std::atomic_ref(*counter).fetch_add(step, std::memory_order_relaxed);
}

}  // namespace

mock::Step pyhccl_aiv_run_host_kernel(const KernelId& kernel, mock::KernelCall& call) noexcept {
  auto& progress = *reinterpret_cast<Progress*>(call.scratch);
  const Invocation& launch = progress.launch;
  if (call.phase == mock::Phase::Start) {
    if (!validate_launch(kernel, call, progress.launch)) return mock::Step::Faulted;
    add_to_counter(launch.head_counter, launch.counter_step);
    progress.round_index = 0;
    progress.in_last_round = post_round(launch, 0, *new (progress.round) Round(launch, call));
  }

  Round& round = *std::launder(reinterpret_cast<Round*>(progress.round));
  const mock::Step step = call.phase == mock::Phase::Cancel ? mock::Step::Faulted : round.advance(call);
  if (step == mock::Step::Faulted) round.cancel();
  if (step != mock::Step::Done) return step;

  if (!progress.in_last_round) {
    progress.in_last_round = post_round(launch, ++progress.round_index, round);
    return mock::Step::Advanced;
  }
  add_to_counter(launch.tail_counter, launch.counter_step);
  return mock::Step::Done;
}

}  // namespace aiv::kernels
