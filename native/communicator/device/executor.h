// Runs single launches: stages their buffers, assigns tags, launches, waits, and cancels if the wait fails.
#pragma once

#include <tuple>

#include "communicator/device/graph.h"
#include "communicator/device/side_stream.h"
#include "communicator/device/workspace.h"

namespace aiv {

// All of its functions need the device's context and the ExecutionLock.
class Executor {
 public:
  Executor(Device& device, Coordinator& coordinator, Workspace& workspace, const Topology& topology);

  // Throws if the runtime fails to destroy a stream.
  void close();

  const Topology& topology() const { return topology_; }
  Device& device() const { return device_; }

  // If the call has a stream, its launches wait for `ready` or, if that is null, for that stream's tasks.
  void begin_step(const Call& call, const Event* ready);

  // Returns false, having done nothing, if no single launch supports the collective. A launch directly on
  // the call's NPU tensors may still be running on return; any other has ended.
  bool try_launch(const Collective& collective, Buffer input, Buffer output, Declined* why = nullptr) {
    return try_launch(topology_, collective, input, output, why);
  }
  bool try_launch_deterministic(const Collective& collective, Buffer input, Buffer output);
  void launch(const Collective& collective, Buffer input, Buffer output);

  // Copies between buffers that do not overlap, each on the host or the device, and waits for the copy.
  void copy(Buffer to, Buffer from, uint64_t bytes);

  // A step whose last kernel is still running must end with `wait_for_kernel` or `cancel_kernel`. After
  // `detach_kernel` that may happen once the call has returned.
  bool is_kernel_running() const { return is_kernel_running_; }
  std::shared_ptr<PendingKernel> detach_kernel(std::shared_ptr<void> storage);
  void wait_for_kernel();
  void cancel_kernel();

  // Whether this step's launches are recorded, by `begin_capture` or by a capture of the user's stream.
  bool is_capturing() const { return target_.capture != Capture::None; }
  bool is_capturing_user_stream() const { return target_.capture == Capture::UserStream; }

  void begin_capture();
  std::unique_ptr<Graph> end_capture();
  void replay(const Graph& graph);

 private:
  using PlanKey = std::tuple<hccl::Command, hccl::DataType, hccl::ReduceOp, uint32_t, uint64_t>;

  std::optional<Plan> get_plan(const Topology& topology, const Collective& collective, Declined* why);
  enum class Capture : uint8_t { None, Communicator, UserStream };

  // Where a step's tasks are queued.
  struct Target {
    aclrtStream stream;
    Capture capture = Capture::None;
    const Event* ready = nullptr;  // Until the stream has been made to wait for it.
    bool has_launched = false;
  };

  // executor.cpp
  void update_timeout();
  void reclaim_side_stream();
  void prepare_stream(bool accesses_tensors);
  bool try_launch(const Topology& topology, const Collective& collective, Buffer input, Buffer output,
                  Declined* why);
  void enqueue(const Topology& topology, const Collective& collective, const Plan* plan,
               const std::byte* input, std::byte* output);
  void enqueue_kernel(const Topology& topology, const Collective& collective, const Plan& plan,
                      const std::byte* input, std::byte* output);
  void enqueue_with_next_tag(const Topology& topology, const Collective& collective, const Plan& plan,
                             const std::byte* input, std::byte* output);
  void avoid_tag_hazards(const Plan& plan);
  BufferSet get_buffer_set() const { return is_capturing() ? BufferSet::Captured : BufferSet::Ordinary; }
  int32_t& get_last_tag() { return last_tags_[static_cast<size_t>(get_buffer_set())]; }
  void check_wait_result(aclError code, const char* function);
  void synchronize(const std::byte* output = nullptr);

  // staging.cpp
  void launch_staged(const Topology& topology, const Collective& collective, const Plan* plan, Buffer input,
                     Buffer output);
  void restore_sharing(const Call& call);
  bool is_call_tensor(Buffer buffer) const;
  void enqueue_copy(std::byte* to, const std::byte* from, uint64_t bytes, aclrtMemcpyKind kind);
  std::string gather_across_hosts(std::string_view message);

  Device& device_;
  Coordinator& coordinator_;
  Workspace& workspace_;
  const Topology topology_;
  double host_timeout_seconds_;
  int32_t kernel_timeout_seconds_;
  int32_t check_interval_ms_;
  bool compares_before_launch_;

  // Where kernels can address host memory, each communicator has its own stream instead, and they run
  // concurrently.
  SideStream* side_stream_ = nullptr;
  aclrtStream launch_stream_ = nullptr;
  aclrtStream capture_stream_ = nullptr;  // Created by the first capture.
  bool is_capture_open_ = false;
  std::vector<Pool::Lease> captured_memory_;
  int32_t last_tags_[2] = {0, 0};  // By BufferSet.

  const Call* call_ = nullptr;
  Target target_;
  std::optional<Event> ready_;
  bool is_kernel_running_ = false;
  std::shared_ptr<PendingKernel> detached_kernel_;
  PlanKey last_plan_key_{};
  std::optional<Plan> last_plan_;
};

}  // namespace aiv
