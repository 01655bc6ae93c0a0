// Validation runs on every launch, so its stages are headers that compile into this one function.
#include <bit>

#include "host_kernels/validation/device_limits.h"
#include "host_kernels/validation/flag_history.h"
#include "host_kernels/validation/hazards.h"
#include "host_kernels/validation/memory.h"

namespace aiv::kernels {
namespace {

uint64_t hash_shared_settings(const Invocation& launch, const Settings& settings, Staging staging) {
  uint64_t digest = settings.blocks | uint64_t{settings.servers} << 32 |
                    static_cast<uint32_t>(settings.device) << 8 | settings.op_base << 16 |
                    settings.cross_node << 17;
  // Each step is a bijection, so two launches that differ in one word never get the same digest.
  const auto add = [&digest](const uint64_t* words, uint32_t count) {
    for (uint32_t i = 0; i < count; ++i) digest = (std::rotl(digest, 29) * 0x9E3779B97F4A7C15) ^ words[i];
  };
  if (staging != Staging::Input) add(&settings.buffer_bytes, 1);
  if (launch.count_matrix) add(launch.count_matrix, launch.ranks * launch.ranks);
  if (launch.kernel.command == hccl::Command::AllGatherV) add(launch.recv_counts, launch.ranks);
  if (launch.kernel.command == hccl::Command::ReduceScatterV) {
    add(launch.send_counts, launch.ranks);
    // A device stages a part at the sender's displacement, and fetches it from the reader's.
    if (staging == Staging::Data) add(launch.send_displs, launch.ranks);
  }
  return digest;
}

}  // namespace

bool validate_launch(const KernelId& kernel, mock::KernelCall& call, Invocation& invocation) {
  try {
    invocation.kernel = kernel;
    const Settings settings = decode_arguments(call, invocation);
    const Extents bytes = measure_extents(invocation, settings);
    const Algorithm algorithm = select_algorithm(invocation, settings, bytes);
    check_device_limits(invocation, settings, bytes, algorithm);
    check_hazards(invocation, settings, bytes, algorithm.staging);
    map_user_buffers(call, invocation, settings, bytes);
    check_overlap(invocation, settings, bytes);
    map_rank_buffers(call, invocation, settings, bytes, algorithm.staging);
    map_counters(call, invocation, settings, bytes);
    check_flag_history(invocation, settings);
    invocation.shared_settings = hash_shared_settings(invocation, settings, algorithm.staging);
    return true;
  } catch (const std::exception& rejection) {
    call.services->fault(&call, rejection.what());
    return false;
  }
}

}  // namespace aiv::kernels
