// Compares the calls of ranks on several hosts, through an all_gather whose shape does not depend on the
// call. Every rank takes part in each step, also in one that it rejects, so all reach the same result.
#include <cstring>

#include "communicator/peers/call_fields.h"
#include "communicator/peers/coordinator.h"

namespace aiv {
namespace {

struct StepChecksum {
  uint64_t checksum;
  uint64_t launch_count;
};

// Returns all ranks' values, concatenated by rank.
template <typename Value>
std::vector<Value> gather_values(const Coordinator::Gather& gather, std::span<const Value> values) {
  const std::string bytes = gather({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  std::vector<Value> gathered(bytes.size() / sizeof(Value));
  std::memcpy(gathered.data(), bytes.data(), bytes.size());
  return gathered;
}

CountMatrix gather_counts(const Coordinator::Gather& gather, std::span<const uint64_t> counts) {
  const std::vector<uint64_t> gathered = gather_values(gather, counts);
  CountMatrix matrix;
  for (auto row = gathered.begin(); row != gathered.end(); row += std::ssize(counts)) {
    matrix.emplace_back(row, row + std::ssize(counts));
  }
  return matrix;
}

}  // namespace

void Coordinator::compare_across_hosts(const CallDescriptor& descriptor) {
  progress_ = Progress::ComparingAcrossHosts;
  std::span<const uint64_t> send_counts, recv_counts;
  if (!descriptor.is_rejection() && has_pairwise_counts(*call_)) {
    send_counts = {call_->send_counts.begin(), call_->send_counts.end()};
    recv_counts = {call_->recv_counts.begin(), call_->recv_counts.end()};
  }
  const StepChecksum local{
      compute_checksum(descriptor.get_fingerprint(), config_.rank, config_.ranks, send_counts, recv_counts),
      launch_count_};
  uint64_t checksum = 0;
  for (const StepChecksum& remote : gather_values(cross_host_gather_, std::span(&local, 1))) {
    checksum += remote.checksum;
    launch_count_ = std::max(launch_count_, static_cast<uint32_t>(remote.launch_count));
  }
  if (checksum == 0) return;

  std::optional<std::string> cause =
      find_mismatch(gather_values(cross_host_gather_, std::span(&descriptor, 1)));
  if (!cause) {
    const CountMatrix sent = gather_counts(cross_host_gather_, send_counts);
    cause = find_count_mismatch(sent, gather_counts(cross_host_gather_, recv_counts)).value_or("");
    *cause += kCountMismatchAdvice;
  }

  // Reporting the failure cancels the kernels of this host's ranks, which other hosts may still need.
  local_.diagnosed_step.store(step_, std::memory_order_release);
  for (uint32_t index = 0; index < block_->slot_count(); ++index) {
    wait_until(
        [&] { return block_->get_slot(index).diagnosed_step.load(std::memory_order_acquire) >= step_; });
  }
  fail(ErrorKind::Mismatch, hccl::Result::Para, *cause + format_rank_states(), config_.rank);
}

}  // namespace aiv
