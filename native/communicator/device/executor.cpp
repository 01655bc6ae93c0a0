#include "communicator/device/executor.h"

#include <cmath>
#include <utility>

#include "communicator/device/accessed_ranges.h"
#include "communicator/device/release_resource.h"

namespace aiv {

Executor::Executor(Device& device, Coordinator& coordinator, Workspace& workspace, const Topology& topology)
    : device_(device), coordinator_(coordinator), workspace_(workspace), topology_(topology) {
  update_timeout();
  if (!device.kernels_address_host_memory) side_stream_ = &SideStream::get(device);
  target_.stream = launch_stream_ = side_stream_ ? side_stream_->handle() : create_stream(device.acl);
  if (coordinator.spans_hosts()) {
    coordinator.set_cross_host_gather(
        [this](std::string_view message) { return gather_across_hosts(message); });
  }
}

void Executor::close() {
  if (is_capture_open_) end_capture();
  std::string error;
  if (capture_stream_) AIV_RELEASE(error, device_.acl, aclrtDestroyStream, capture_stream_);
  if (!side_stream_) AIV_RELEASE(error, device_.acl, aclrtDestroyStream, launch_stream_);
  if (!error.empty()) throw_runtime(hccl::Result::Runtime, error);
}

// The kernel's timeout is a second longer than the host's, whose message can name the missing rank.
//
// A device kernel does not check its peers' arguments, so the calls are compared before it starts. A host
// kernel checks each copy, so the comparison can overlap it, unless the kernel's timeout is the shorter one.
void Executor::update_timeout() {
  const double seconds = coordinator_.timeout_seconds();
  kernel_timeout_seconds_ = static_cast<int32_t>(std::min(std::ceil(seconds) + 1, double{INT32_MAX}));
  compares_before_launch_ = !device_.kernels_address_host_memory || coordinator_.spans_hosts() ||
                            device_.launcher.timeout_us(kernel_timeout_seconds_) < seconds * 1e6;
  check_interval_ms_ = static_cast<int32_t>(coordinator_.get_check_interval().count());
  host_timeout_seconds_ = seconds;
}

void Executor::begin_step(const Call& call, const Event* ready) {
  call_ = &call;
  target_ = is_capture_open_ ? Target{capture_stream_, Capture::Communicator} : Target{launch_stream_};
  if (host_timeout_seconds_ != coordinator_.timeout_seconds()) update_timeout();
  if (call.stream && !is_capture_open_) {
    if (ready) {
      target_.ready = ready;
    } else if (is_stream_capturing(device_.acl, call.stream)) {
      target_ = {call.stream, Capture::UserStream};
      get_last_tag() = 0;  // Other graphs may be replayed between any two calls of this one.
    } else {
      target_.ready = &ready_.emplace(device_, call.stream);
    }
  }
  if (is_capturing()) {
    coordinator_.mark_captured();
  } else if (device_.host_pool.has_private_blocks()) [[unlikely]] {
    restore_sharing(call);
  }
  if (side_stream_) reclaim_side_stream();
}

void Executor::reclaim_side_stream() {
  coordinator_.wait_until([&] { return side_stream_->try_reclaim(); });
}

// Call it before queuing any task of a step.
void Executor::prepare_stream(bool accesses_tensors) {
  if (is_kernel_running_) wait_for_kernel();
  if (!target_.ready || !accesses_tensors) return;
  std::exchange(target_.ready, nullptr)->block(target_.stream);
  ready_.reset();
}

bool Executor::try_launch_deterministic(const Collective& collective, Buffer input, Buffer output) {
  Topology topology = topology_;
  topology.deterministic = 1;
  return try_launch(topology, collective, input, output, nullptr);
}

// A plan depends only on its arguments, so a repeated collective that has no per-rank counts reuses it.
inline std::optional<Plan> Executor::get_plan(const Topology& topology, const Collective& collective,
                                              Declined* why) {
  if (&topology != &topology_ || !collective.send_counts.empty() || !collective.recv_counts.empty() ||
      !collective.count_matrix.empty()) {
    return plan(topology, collective, why);
  }
  const PlanKey key{collective.command, collective.type, collective.op, collective.root, collective.count};
  if (!last_plan_ || key != last_plan_key_) {
    last_plan_ = plan(topology, collective, why);
    last_plan_key_ = key;
  }
  return last_plan_;
}

bool Executor::try_launch(const Topology& topology, const Collective& collective, Buffer input, Buffer output,
                          Declined* why) {
  std::optional<Plan> planned;  // None for a single rank, whose every collective is a copy.
  if (topology.ranks > 1 && !(planned = get_plan(topology, collective, why))) return false;

  if (!planned && !is_capturing()) {
    const AccessedRanges accessed(collective, topology);
    copy(output + accessed.output.begin, input + accessed.input.begin, accessed.output.bytes());
    return true;
  }
  const Plan* const chosen = planned ? &*planned : nullptr;
  if (!device_.kernels_address_host_memory) {
    launch_staged(topology, collective, chosen, input, output);
    return true;
  }
  if (compares_before_launch_ || is_capturing()) coordinator_.compare();
  prepare_stream(input.on_device || output.on_device);
  enqueue(topology, collective, chosen, input.data, output.data);
  if (!is_capturing()) synchronize(output.data);
  coordinator_.compare();
  return true;
}

void Executor::launch(const Collective& collective, Buffer input, Buffer output) {
  if (Declined why; !try_launch(collective, input, output, &why)) throw_unsupported(why.reason);
}

void Executor::enqueue(const Topology& topology, const Collective& collective, const Plan* plan,
                       const std::byte* input, std::byte* output) {
  if (!plan) {
    const AccessedRanges accessed(collective, topology);
    return enqueue_copy(output + accessed.output.begin, input + accessed.input.begin, accessed.output.bytes(),
                        ACL_MEMCPY_DEVICE_TO_DEVICE);
  }
  coordinator_.publish();
  coordinator_.log().record_launch(get_kernel_name(*plan));
  enqueue_kernel(topology, collective, *plan, input, output);
}

void Executor::enqueue_kernel(const Topology& topology, const Collective& collective, const Plan& plan,
                              const std::byte* input, std::byte* output) {
  try {
    if (!device_.kernels_address_host_memory) avoid_tag_hazards(plan);
    enqueue_with_next_tag(topology, collective, plan, input, output);
  } catch (...) {
    if (!is_capturing()) cancel_kernel();  // It may have been queued despite the error.
    throw;
  }
}

void Executor::enqueue_with_next_tag(const Topology& topology, const Collective& collective, const Plan& plan,
                                     const std::byte* input, std::byte* output) {
  Resources resources = workspace_.get_resources(get_buffer_set(), plan.data_buffer);
  resources.input = reinterpret_cast<uint64_t>(input);
  resources.output = reinterpret_cast<uint64_t>(output);
  int32_t& tag = get_last_tag();
  resources.tag = tag = tag % hccl::kLastTag + 1;
  device_.launcher.launch(topology, collective, plan, resources,
                          {target_.stream, kernel_timeout_seconds_, coordinator_.config().name});
}

// A kernel with tag 1 begins with a barrier across the ranks, and clears the flags.
void Executor::avoid_tag_hazards(const Plan& plan) {
  // On one server a kernel may overwrite the flags that a slower peer's previous kernel still reads. The
  // comparison of calls is the barrier before a call's first launch; any other launch needs tag 1.
  int32_t& last_tag = get_last_tag();
  const bool follows_barrier = !std::exchange(target_.has_launched, true) && !is_capturing();
  if (topology_.servers == 1 && !follows_barrier) last_tag = 0;
  if (!plan.cross_node || last_tag % hccl::kLastTag != 0) return;

  // The cross-node clearing can erase a flag that a faster peer has just written, so one-element all_gathers
  // start the tag cycle. The one-server kernel clears safely. The cross-node one reads a peer's flag before
  // it writes any, and a second launch replaces that flag, which the next tag 1 would misread. That would not
  // do between one-server kernels: a looping all_reduce with tag 1 leaves the same value in the same slot.
  const Collective gather{.command = hccl::Command::AllGather, .type = hccl::DataType::Uint32, .count = 1};
  Declined why;
  const std::optional<Plan> gather_plan = aiv::plan(topology_, gather, &why);
  if (!gather_plan) throw_unsupported(why.reason);
  std::byte* const scratch = workspace_.get_scratch();
  for (int launch = 0; launch < (gather_plan->cross_node ? 2 : 1); ++launch) {
    enqueue_with_next_tag(topology_, gather, *gather_plan, scratch, scratch + Workspace::kScratchBytes / 2);
  }
}

std::shared_ptr<PendingKernel> Executor::detach_kernel(std::shared_ptr<void> storage) {
  return detached_kernel_ = std::make_shared<PendingKernel>(device_, target_.stream, std::move(storage));
}

void Executor::wait_for_kernel() {
  synchronize();
  is_kernel_running_ = false;
  if (const auto kernel = std::move(detached_kernel_)) kernel->take_storage();
}

void Executor::cancel_kernel() {
  is_kernel_running_ = false;
  const std::shared_ptr<PendingKernel> kernel = std::move(detached_kernel_);
  const bool is_aborted =
      (!kernel || kernel->mark_failed()) && device_.acl.aclrtStreamAbort(target_.stream) == ACL_SUCCESS;
  if (!kernel) return;
  if (is_aborted) {
    kernel->take_storage();
  } else {
    side_stream_->abandon(*kernel);
    workspace_.keep_mapped_until(kernel->end());
    side_stream_->try_reclaim();
  }
}

void Executor::check_wait_result(aclError code, const char* function) {
  if (code == ACL_SUCCESS) return;
  const std::string failure = device_.acl.describe_failure(code, function);
  coordinator_.diagnose_failure();
  if (code == ACL_ERROR_RT_VECTOR_CORE_TIMEOUT) {
    coordinator_.fail_timeout(concat(failure, ". The kernel of rank ", topology_.rank, " timed out waiting"));
  }
  throw_runtime(hccl::Result::Runtime, failure);
}

void Executor::synchronize(const std::byte* output) {
  const Acl& acl = device_.acl;
  const aclrtStream stream = target_.stream;
  try {
    // CANN logs an error for each wait that expires, and may snapshot the device, so a device is polled
    // first. The wait is still needed: a query reports a kernel's failure only in stop mode.
    if (!device_.kernels_address_host_memory) {
      coordinator_.wait_until([&] {
        aclrtStreamStatus status = ACL_STREAM_STATUS_NOT_READY;
        check_wait_result(acl.aclrtStreamQuery(stream, &status), "aclrtStreamQuery");
        return status == ACL_STREAM_STATUS_COMPLETE;
      });
    }
    aclError code;
    while ((code = acl.aclrtSynchronizeStreamWithTimeout(stream, check_interval_ms_)) ==
           ACL_ERROR_RT_STREAM_SYNC_TIMEOUT) {
      acl.aclGetRecentErrMsg();  // An expiry is no error, and its messages would accumulate.
      coordinator_.check_async_errors();
    }
    check_wait_result(code, "aclrtSynchronizeStreamWithTimeout");
  } catch (...) {
    cancel_kernel();
    // A peer that was stopped while it wrote the output would finish that chunk when it runs again.
    if (Pool::Lease lease = device_.host_pool.share(output)) workspace_.hold(std::move(lease));
    throw;
  }
}

void Executor::begin_capture() {
  if (!capture_stream_) capture_stream_ = create_stream(device_.acl);
  AIV_ACL(device_.acl, aclmdlRICaptureBegin, capture_stream_, ACL_MODEL_RI_CAPTURE_MODE_RELAXED);
  is_capture_open_ = true;
  last_tags_[static_cast<size_t>(BufferSet::Captured)] = 0;  // Tag 1 clears the flags of any other graph.
}

std::unique_ptr<Graph> Executor::end_capture() {
  is_capture_open_ = false;
  std::vector<Pool::Lease> memory = std::exchange(captured_memory_, {});
  aclmdlRI model = nullptr;
  AIV_ACL(device_.acl, aclmdlRICaptureEnd, capture_stream_, &model);
  return std::make_unique<Graph>(device_, model, coordinator_.log().number(), std::move(memory));
}

void Executor::replay(const Graph& graph) {
  if (compares_before_launch_) coordinator_.compare();
  coordinator_.publish();
  prepare_stream(true);
  AIV_ACL(device_.acl, aclmdlRIExecuteAsync, graph.model(), target_.stream);
  synchronize();
}

}  // namespace aiv
