#include "launcher/launcher.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <map>
#include <memory>

#include "launcher/observer.h"
#include "launcher/timeout.h"
#include "support/per_process.h"

namespace aiv {
namespace {

struct Installs {
  std::mutex mutex;
  std::map<std::string, std::unique_ptr<Launcher>> launchers;  // By real path.
};

int64_t get_time_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Launcher& Launcher::get_instance(const std::string& home) {
  std::error_code error;
  std::string real = std::filesystem::canonical(home, error);
  if (error) real = home;  // Loading the runtime then reports what is missing.
  Installs& all = per_process<Installs>();
  const std::lock_guard lock(all.mutex);
  auto found = all.launchers.find(real);
  if (found == all.launchers.end()) found = all.launchers.emplace(real, new Launcher(real)).first;
  return *found->second;
}

bool Launcher::is_registered_anywhere(const Kernel& kernel) {
  Installs& all = per_process<Installs>();
  const std::lock_guard lock(all.mutex);
  return std::ranges::any_of(
      all.launchers, [&](const auto& entry) { return entry.second->registry_.is_registered(kernel); });
}

uint32_t Launcher::timeout_us(int32_t timeout_seconds) const {
  return compute_timeout_us(timeout_seconds, [&] {
    uint64_t step_us = 0;
    AIV_ACL(acl_, aclrtGetOpTimeOutInterval, &step_us);
    return step_us;
  });
}

void Launcher::launch(const Topology& topology, const Collective& collective, const Plan& plan,
                      const Resources& resources, const Submission& submission) {
  const Release& release = *topology.release;
  const PlannedCall call{topology, collective, plan, resources};
  if (resources.tag == 1 && release.get_flag_clearing(plan.cross_node) != FlagClearing::Kernel) [[unlikely]] {
    clear_flags(release, validate_arguments(*plan.kernel, release, pack_arguments(call)), plan.num_blocks,
                submission);
  }
  submit(*plan.kernel, release, plan.num_blocks, pack_arguments(call), submission);
}

void Launcher::launch_packed(const Kernel& kernel, std::span<std::byte> args,
                             std::optional<uint32_t> requested_blocks, const Submission& submission) {
  const Release& release = get_release();
  const LaunchFields fields = validate_arguments(kernel, release, args);
  if (!fields.num_blocks && !requested_blocks) {
    throw_bad_value("the arguments of CANN ", release.name, " have no numBlocks, so pass num_blocks");
  }
  const uint32_t num_blocks = requested_blocks ? *requested_blocks : *fields.num_blocks;
  validate_block_count(kernel, num_blocks);
  if (fields.num_blocks.value_or(num_blocks) != num_blocks) {
    throw_bad_value("num_blocks is ", num_blocks, ", but the arguments have numBlocks ", *fields.num_blocks);
  }
  // The runtime does not check this, and blocks that wait for one that never starts hang until the timeout.
  uint32_t cores = 0;
  AIV_ACL(acl_, aclrtGetResInCurrentThread, ACL_RT_DEV_RES_VECTOR_CORE, &cores);
  if (num_blocks > cores) {
    throw_bad_value(kernel.name, " has numBlocks ", num_blocks, ", but this thread may use ", cores,
                    " vector cores");
  }
  if (fields.tag == 1 && !fields.uses_rdma && kernel.command != hccl::kSyncCommand) {
    clear_flags(release, fields, num_blocks, submission);
  }
  submit(kernel, release, num_blocks, args, submission);
}

// Queues the release's sync sequence, if the collective's kernel does not clear the flags itself.
void Launcher::clear_flags(const Release& release, const LaunchFields& collective, uint32_t num_blocks,
                           const Submission& submission) {
  const FlagClearing clearing = release.get_flag_clearing(collective.cross_node);
  if (clearing == FlagClearing::Kernel) return;
  const auto launch_sync = [&](int32_t tag) {
    std::vector<std::byte> args = pack_sync_arguments(release, collective, tag);
    const uint32_t sync_blocks =
        collective.cross_node ? std::min(collective.ranks, num_blocks) : collective.ranks;
    submit(get_sync_kernel(collective.cross_node), release, sync_blocks, args, submission);
  };
  launch_sync(1);
  if (clearing == FlagClearing::SyncAndMemcpy) {
    const uint64_t flags = collective.get_flag_address();
    AIV_ACL(acl_, aclrtMemcpyAsync, reinterpret_cast<void*>(flags), hccl::kLiveFlagBytes,
            reinterpret_cast<void*>(flags + hccl::kLiveFlagBytes), hccl::kLiveFlagBytes,
            ACL_MEMCPY_DEVICE_TO_DEVICE, submission.stream);
  }
  launch_sync(2);
  if (clearing == FlagClearing::SyncKernel) launch_sync(3);
}

void Launcher::submit(const Kernel& kernel, const Release& release, uint32_t num_blocks,
                      std::span<std::byte> args, const Submission& submission) {
  const Observer* const observer = active_observer.load(std::memory_order_acquire);
  const int64_t begin_ns = observer ? get_time_ns() : 0;
  const uint32_t timeout = timeout_us(submission.timeout_seconds);
  queue(kernel, num_blocks, args, submission.stream, timeout);
  const AclStatus cached = cache_op_info(submission);
  if (!observer && cached.code == ACL_SUCCESS) [[likely]]
    return;

  // The runtime's message is taken first, since the observer may call the runtime.
  const std::string failure = cached.code ? acl_.describe_failure(cached.code, cached.function) : "";
  if (observer) {
    observer->on_launch({kernel, release, num_blocks, args, timeout, submission.stream,
                         submission.communicator, begin_ns, get_time_ns()});
  }
  if (cached.code) throw_runtime(hccl::Result::Runtime, kernel.name, " is queued, but ", failure);
}

void Launcher::queue(const Kernel& kernel, uint32_t num_blocks, std::span<std::byte> args, aclrtStream stream,
                     uint32_t timeout) {
  aclrtLaunchKernelAttr attributes[] = {
      {ACL_RT_LAUNCH_KERNEL_ATTR_SCHEM_MODE, {.schemMode = 1}},  // All blocks start together.
      {ACL_RT_LAUNCH_KERNEL_ATTR_TIMEOUT_US, {.timeoutUs = {timeout, 0}}},
      {ACL_RT_LAUNCH_KERNEL_ATTR_ENGINE_TYPE, {.engineType = ACL_RT_ENGINE_TYPE_AIV}},
  };
  aclrtLaunchKernelCfg config{attributes, std::size(attributes)};
  const auto attempt = [&](aclrtFuncHandle function) {
    return acl_.aclrtLaunchKernelWithHostArgs(function, num_blocks, stream, &config, args.data(), args.size(),
                                              nullptr, 0);
  };
  const Registry::Lease lease(registry_, kernel);
  aclError code = attempt(lease.function());
  if (code == ACL_ERROR_RT_INVALID_HANDLE) [[unlikely]] {
    acl_.aclGetRecentErrMsg();  // Clears the message, which a later failure would include.
    code = attempt(lease.refetch());
  }
  if (code != ACL_SUCCESS) [[unlikely]] {
    throw_runtime(hccl::Result::Runtime, "cannot launch ", kernel.name, ": ",
                  acl_.describe_failure(code, "aclrtLaunchKernelWithHostArgs"));
  }
}

// Labels a captured task with its communicator, if the stream asks for that.
Launcher::AclStatus Launcher::cache_op_info(const Submission& submission) const {
  // The default stream cannot be captured, and the runtime rejects a capture query on it.
  if (!submission.stream) return {};
  aclmdlRICaptureStatus status = ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  aclmdlRI model = nullptr;
  aclError code = acl_.aclmdlRICaptureGetInfo(submission.stream, &status, &model);
  if (code == ACL_ERROR_RT_FEATURE_NOT_SUPPORT) return {};
  if (code != ACL_SUCCESS) return {code, "aclmdlRICaptureGetInfo"};

  aclrtStreamAttrValue value{};
  code = acl_.aclrtGetStreamAttribute(submission.stream, ACL_STREAM_ATTR_CACHE_OP_INFO, &value);
  if (code != ACL_SUCCESS) return {code, "aclrtGetStreamAttribute"};

  const std::string& name = submission.communicator;
  const bool enabled = status == ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE && value.cacheOpInfoSwitch == 1;
  if (!enabled || !acl_.aclrtCacheLastTaskExtendInfo || name.empty()) return {};
  code = acl_.aclrtCacheLastTaskExtendInfo(name.c_str(), name.size());
  if (code == ACL_ERROR_RT_FEATURE_NOT_SUPPORT) return {};
  return {code, "aclrtCacheLastTaskExtendInfo"};
}

}  // namespace aiv
