// The Executor's copies between host and device memory.
#include <cstring>
#include <utility>

#include "communicator/device/accessed_ranges.h"
#include "communicator/device/context.h"
#include "communicator/device/executor.h"

namespace aiv {

// Lets peers map pooled arrays again after a fork. That could lose another thread's concurrent write, so it
// applies only to an array of which the call accesses every row.
void Executor::restore_sharing(const Call& call) {
  const auto restore = [&](const Array& array, const Counts& counts, const Counts& displs) {
    uint64_t row_count = 0;
    for (size_t peer = 0; peer < counts.size(); ++peer) {
      if (!displs.empty() && displs[peer] != row_count) return;
      row_count += counts[peer];
    }
    if (counts.empty() || row_count == array.rows)
      device_.host_pool.restore_sharing(array.data, array.bytes());
  };
  restore(call.input, call.send_counts, call.send_displs);
  const bool has_unused_rows = call.operation == Operation::ReduceScatterV
                                   ? call.output.rows != call.send_counts[topology_.rank]
                                   : call.exchanges_counts && call.recv_counts.empty();
  if (!has_unused_rows) restore(call.output, call.recv_counts, call.recv_displs);
}

// Whether the buffer is unused, or lies in one of the call's own NPU tensors.
bool Executor::is_call_tensor(Buffer buffer) const {
  const auto is_within = [&](const Array& array) {
    return array.on_device && buffer.data >= array.data && buffer.data < array.data + array.bytes();
  };
  return !buffer.data || is_within(call_->input) || is_within(call_->output);
}

void Executor::launch_staged(const Topology& topology, const Collective& collective, const Plan* plan,
                             Buffer input, Buffer output) {
  const AccessedRanges accessed(collective, topology);
  Pool::Lease staged_input, staged_output;
  const auto stage = [&](Buffer buffer, ByteRange range, Pool::Lease& lease) -> std::byte* {
    if (buffer.on_device) return buffer.data;
    if (range.bytes() == 0) return nullptr;
    lease = device_.staging_pool.allocate(range.end);
    return lease->data;
  };
  std::byte* const device_input = stage(input, accessed.input, staged_input);
  const bool in_place = input.data == output.data && accessed.input == accessed.output;
  std::byte* const device_output = in_place ? device_input : stage(output, accessed.output, staged_output);

  coordinator_.compare();
  prepare_stream(input.on_device || output.on_device);
  const bool is_broadcast = collective.command == hccl::Command::Broadcast;
  const bool is_root = is_broadcast && collective.root == topology.rank;
  if (staged_input && (!is_broadcast || is_root)) {
    enqueue_copy(device_input + accessed.input.begin, input.data + accessed.input.begin,
                 accessed.input.bytes(), ACL_MEMCPY_HOST_TO_DEVICE);
  }
  enqueue(topology, collective, plan, device_input, device_output);
  if (!is_capturing() && call_->stream && is_call_tensor(input) && is_call_tensor(output)) {
    is_kernel_running_ = true;
    return;
  }

  // A copy to pageable memory would wait for the kernel inside the runtime, where no error is checked.
  if (!is_capturing()) synchronize();
  if (!output.on_device && !is_root) {
    for_each_written_range(collective, accessed, [&](ByteRange range) {
      enqueue_copy(output.data + range.begin, device_output + range.begin, range.bytes(),
                   ACL_MEMCPY_DEVICE_TO_HOST);
    });
    if (!is_capturing()) synchronize();
  }
  if (target_.capture == Capture::Communicator) {
    captured_memory_.push_back(std::move(staged_input));
    captured_memory_.push_back(std::move(staged_output));
  }
}

void Executor::enqueue_copy(std::byte* to, const std::byte* from, uint64_t bytes, aclrtMemcpyKind kind) {
  if (bytes == 0 || to == from) return;
  try {
    run_in_relaxed_capture_mode(device_.acl, [&] {  // With pageable memory the copy is synchronous.
      AIV_ACL(device_.acl, aclrtMemcpyAsync, to, bytes, from, bytes, kind, target_.stream);
    });
  } catch (...) {
    if (!is_capturing()) cancel_kernel();  // Earlier copies must not outlive their buffers.
    throw;
  }
}

void Executor::copy(Buffer to, Buffer from, uint64_t bytes) {
  if (bytes == 0 || to.data == from.data) return;
  if (!to.on_device && !from.on_device) {
    std::memcpy(to.data, from.data, bytes);
    return;
  }
  const bool waits_for_user_stream = target_.ready != nullptr;
  prepare_stream(true);
  if (is_capturing()) {
    if (!to.on_device || !from.on_device) throw_unsupported("a graph cannot capture a copy through the host");
  } else if (waits_for_user_stream && !(to.on_device && from.on_device)) {
    synchronize();  // A copy with pageable memory would wait inside the runtime, where no error is checked.
  }
  const aclrtMemcpyKind to_device = from.on_device ? ACL_MEMCPY_DEVICE_TO_DEVICE : ACL_MEMCPY_HOST_TO_DEVICE;
  enqueue_copy(to.data, from.data, bytes, to.on_device ? to_device : ACL_MEMCPY_DEVICE_TO_HOST);
  if (!is_capturing()) synchronize();
}

// An all_gather that is not part of any call: it runs immediately, even during a capture.
std::string Executor::gather_across_hosts(std::string_view message) {
  const ContextScope scope(device_.acl, device_.context);
  struct TargetScope {
    Target& target;
    Target previous;
    ~TargetScope() { target = previous; }
  } const target_scope{target_, std::exchange(target_, Target{launch_stream_})};
  if (side_stream_) reclaim_side_stream();

  const Collective gather{.command = hccl::Command::AllGather,
                          .type = hccl::DataType::Uint32,
                          .count = message.size() / sizeof(uint32_t)};
  Declined why;
  const std::optional<Plan> gather_plan = plan(topology_, gather, &why);
  if (!gather_plan) throw_unsupported(why.reason);

  const uint64_t output_offset = round_up(message.size(), 512),
                 output_bytes = message.size() * topology_.ranks;
  const Pool::Lease host = device_.host_pool.allocate(output_offset + output_bytes);
  const Pool::Lease staged = side_stream_ ? device_.staging_pool.allocate(host->bytes) : nullptr;
  std::byte* const data = staged ? staged->data : host->data;
  std::memcpy(host->data, message.data(), message.size());
  enqueue_copy(data, host->data, message.size(), ACL_MEMCPY_HOST_TO_DEVICE);
  enqueue_kernel(topology_, gather, *gather_plan, data, data + output_offset);
  enqueue_copy(host->data + output_offset, data + output_offset, output_bytes, ACL_MEMCPY_DEVICE_TO_HOST);
  synchronize(host->data);
  return {reinterpret_cast<const char*>(host->data + output_offset), output_bytes};
}

}  // namespace aiv
