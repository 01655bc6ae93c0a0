#include "communicator/communicator.h"

#include <cstdio>

#include "communicator/device/context.h"
#include "communicator/device/process.h"

namespace aiv {
namespace {

// How long `close` waits for the peers to close too, so that it can free this rank's buffers immediately.
constexpr std::chrono::seconds kCloseTimeout{1};

std::string format_rank(const GroupConfig& config) {
  return concat("rank ", config.rank, " of ", config.ranks,
                config.name == kWorldName ? "" : " in communicator '" + config.name + "'");
}

// Returns `prefix` and "interrupted by KeyboardInterrupt", without the traceback. It does not allocate, as
// the interruption may be std::bad_alloc.
FixedString<512> format_interruption(const char* prefix, const std::exception& interruption,
                                     const char* suffix = "") {
  const std::string_view cause = interruption.what();
  const size_t length = std::min({cause.find('\n'), cause.find(": <EMPTY"), size_t{400}});
  FixedString<512> text;
  std::snprintf(text.characters, sizeof(text.characters), "%s interrupted by %.*s%s", prefix,
                static_cast<int>(length), cause.data(), suffix);
  return text;
}

}  // namespace

// A call that is interrupted before it executes has no sequence number, so the ranks cannot continue.
template <typename Wait>
auto Communicator::abort_if_interrupted(Wait block) {
  try {
    return block();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& interruption) {
    abort(format_interruption("it was", interruption).characters);
    throw;
  }
}

inline Communicator::CallLock Communicator::acquire_lock() {
  check_not_inherited();
  return abort_if_interrupted([&] {
    using DeviceLock = std::optional<ExecutionLock>;
    return CallLock{device_queue_ ? DeviceLock(*device_queue_) : DeviceLock(), ExecutionLock(queue_)};
  });
}

inline bool Communicator::is_blocked_by_capture() const {
  return capturing_thread_.load(std::memory_order_relaxed) != std::thread::id{} && !is_capturing() &&
         !get_state().broken;
}

// Also waits for another thread's capture to end, and throws if the communicator is closed.
inline Communicator::CallLock Communicator::acquire_lock_for_call(Operation operation) {
  for (;; wait_for_capture(operation)) {
    CallLock lock = acquire_lock();
    check_open(operation);
    if (!is_blocked_by_capture()) [[likely]]
      return lock;
  }
}

void Communicator::wait_for_capture(Operation operation) {
  const Clock::time_point start = Clock::now();
  for (Backoff backoff; is_blocked_by_capture();) {
    if (!backoff.pause()) continue;
    abort_if_interrupted(check_signals_);
    if (count_seconds_since(start) < timeout_seconds_) continue;
    const std::string cause =
        concat("a call waited ", timeout_seconds_.load(), " s for another thread's capture to end");
    abort(cause);
    throw add_context({ErrorKind::Timeout, hccl::Result::Timeout,
                       cause + ". Do not wait for other threads' calls inside capture()."},
                      get_name(operation));
  }
}

// Runs part of a step. A failure either rejects the call or breaks the communicator on all ranks.
template <typename Action>
void Communicator::report_failures(Action action, bool may_reject) {
  Coordinator& coordinator = *coordinator_;
  CallLog& log = coordinator.log();
  const uint32_t rank = coordinator.config().rank;
  try {
    try {
      return action();
    } catch (const Error& error) {
      if (!coordinator.has_failed()) {
        const bool is_fault = error.kind() == ErrorKind::Runtime && error.code() != hccl::Result::Oom;
        if (may_reject && !is_fault && !coordinator.has_published()) {
          coordinator.reject(error.what());
          throw add_context(error, format_call(log.operation(), log.number()));
        }
        coordinator.report_failure(error.kind(), error.code(), concat("on rank ", rank, ", ", error.what()),
                                   rank);
      }
    }
  } catch (const Error&) {
    throw;
  } catch (const std::exception& interruption) {
    char prefix[32];
    std::snprintf(prefix, sizeof(prefix), "rank %u was", rank);
    coordinator.report_failure(ErrorKind::PeerLost, hccl::Result::Remote,
                               format_interruption(prefix, interruption, ".").characters, rank);
    throw;
  }
  log.close(Status::Failed);
  const Failure& first = *coordinator.get_failure();
  const std::string message =
      concat(coordinator.has_failed_earlier() ? "an earlier call failed: " : "", first.cause.get(),
             log.number() == 0 ? "" : "\nThis communicator is broken: close it, and make a new one.");
  throw add_context({first.kind, first.code, message}, format_call(log.operation(), log.number()));
}

Communicator::Communicator(const std::string& home, int32_t device_index,
                           std::shared_ptr<ControlBlock> control_block, GroupConfig config,
                           const Settings& settings)
    : fork_generation_(fork_generation),
      error_prefix_(format_rank(config)),
      timeout_seconds_(config.timeout_seconds),
      check_signals_(config.check_signals),
      coordinator_(std::make_unique<Coordinator>(control_block, std::move(config))),
      queue_(check_signals_) {
  try {
    report_failures(
        [&] {
          Device& device = *(device_ = &Device::open(home, device_index));
          if (!device.kernels_address_host_memory)
            device_queue_ = &CallQueue::get_for_device(device, check_signals_);
          workspace_ = std::make_unique<Workspace>(device, control_block);
          const ContextScope scope(device.acl, device.context);
          run_in_relaxed_capture_mode(device.acl,
                                      [&] { topology_ = workspace_->connect(*coordinator_, settings); });
          executor_ = std::make_unique<Executor>(device, *coordinator_, *workspace_, topology_);
          composer_ = std::make_unique<Composer>(*executor_, *coordinator_);
          coordinator_->gather(char{});  // No rank may launch, or close, before all have mapped its buffers.
          coordinator_->finish_step();
          coordinator_->log().close(Status::Done);
        },
        false);
  } catch (...) {
    try {
      disconnect(kCloseTimeout);
    } catch (const Error&) {
      // The first failure is the one to raise.
    }
    throw;
  }
}

Error Communicator::add_context(const Error& error, const std::string& call) const {
  return {error.kind(), error.code(), concat(error_prefix_, ": ", call, ": ", error.what())};
}

bool Communicator::is_inherited() const {
  return fork_generation_ != fork_generation.load(std::memory_order_relaxed);
}

void Communicator::check_not_inherited() const {
  if (!is_inherited()) return;
  throw_runtime(hccl::Result::Unavail, error_prefix_,
                ": this process is a fork of the rank, and only the rank itself may use its communicator");
}

void Communicator::check_open(Operation operation) const {
  if (coordinator_) return;
  throw add_context({ErrorKind::Runtime, hccl::Result::Unavail, "the communicator is closed"},
                    get_name(operation));
}

// `task` is null for a blocking call.
void Communicator::execute(Call& call, Task* task) {
  Coordinator& coordinator = *coordinator_;
  const auto run_step = [&](const Event* ready, bool is_last, auto launch) {
    const ContextScope scope(device_->acl, device_->context);
    try {
      executor_->begin_step(call, ready);
      launch();
      coordinator.compare();
      if (executor_->is_kernel_running()) [[unlikely]] {
        if (is_last && try_detach_kernel(call, task)) return;
        executor_->wait_for_kernel();
      }
    } catch (const std::exception&) {
      if (executor_->is_kernel_running()) executor_->cancel_kernel();
      throw;
    }
    coordinator.finish_step();
    if (is_last) coordinator.log().close(Status::Done);
  };
  if (call.graph) call.graph_id = call.graph->id();
  coordinator.log().open(call);
  report_failures(
      [&] {
        const Event* ready = task && task->ready ? &*task->ready : nullptr;
        coordinator.begin_step(call);
        call.prepare_inputs();
        if (call.exchanges_counts) {
          run_step(ready, false, [&] { composer_->exchange_counts(call); });
          coordinator.begin_step(call);
          call.bind_output();
          ready = nullptr;  // The output's previous user may have been queued after that event.
        }
        run_step(ready, true, [&] { composer_->perform(call); });
      },
      true);
}

// Lets the call return while its kernel runs. The step is finished by a task at the front of the queue, so
// the kernel has ended before this rank publishes another call.
bool Communicator::try_detach_kernel(Call& call, Task* task) {
  std::shared_ptr<void> storage = call.retain_storage();
  if (!storage) return false;
  struct Completion {
    explicit Completion(Operation operation) : call(operation) {}
    Call call;
    Task task{call};
  };
  const auto owner = std::make_shared<Completion>(call.operation);
  const std::shared_ptr<Task> completion(owner, &owner->task);
  completion->kernel = executor_->detach_kernel(std::move(storage));
  if (!task) completion->kernel->try_add_waiter(call.stream);
  if (!try_enqueue(completion)) return false;
  if (task) task->completion = completion;
  return true;
}

void Communicator::complete_kernel() {
  report_failures(
      [&] {
        std::optional<ContextScope> scope;
        try {
          scope.emplace(device_->acl, device_->context);
        } catch (const Error&) {
          executor_->cancel_kernel();
          throw;
        }
        executor_->wait_for_kernel();
        coordinator_->finish_step();
        coordinator_->log().close(Status::Done);
      },
      false);
}

void Communicator::run(Call& call) {
  const CallLock lock = acquire_lock_for_call(call.operation);
  try {
    execute(call, nullptr);
  } catch (const std::exception&) {
    mark_failure_raised();
    throw;
  }
}

bool Communicator::try_submit(const std::shared_ptr<Task>& task) noexcept {
  if (is_inherited() || get_state().broken) return false;
  if (const aclrtStream stream = task->call.stream) {
    try {
      const ContextScope scope(device_->acl, device_->context);
      if (is_stream_capturing(device_->acl, stream)) return false;
      task->ready.emplace(*device_, stream);
    } catch (const std::exception&) {
      return false;
    }
  }
  return try_enqueue(task);
}

bool Communicator::try_enqueue(const std::shared_ptr<Task>& task) noexcept {
  const std::lock_guard lock(mutex_);
  if (is_closing_ || capturing_thread_.load() != std::thread::id{}) return false;
  task->runner = this;
  try {
    get_task_queue().submit(task);
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

void Communicator::run_task(Task& task) {
  std::optional<ExecutionLock> lock;
  if (device_queue_) lock.emplace(queue_);
  try {
    if (task.kernel) return complete_kernel();
    execute(task.call, &task);
    task.ready.reset();
    task.call.write_back();
  } catch (const Error& error) {
    task.error = std::current_exception();
    record_unawaited_error(task, error);
  } catch (const std::exception& interruption) {
    const Error error = add_context(
        {ErrorKind::Runtime, hccl::Result::Runtime, format_interruption("the call was", interruption).get()},
        get_name(task.call.operation));
    task.error = std::make_exception_ptr(error);
    if (!CallQueue::is_worker_thread()) {
      mark_failure_raised();
      throw;
    }
    record_unawaited_error(task, error);
  }
}

// A broken communicator fails every later call too, so only its first failure is recorded. A call that fails
// because this rank aborted is not recorded at all.
void Communicator::record_unawaited_error(Task& task, const Error& error) {
  const std::lock_guard lock(mutex_);
  if (!coordinator_->has_failed()) {
    task.unawaited_error.record(error);
    return;
  }
  const bool is_cancelled = coordinator_->has_aborted() && error.kind() == ErrorKind::PeerLost;
  if (!is_cancelled && !is_failure_raised_ && unawaited_failure_id_ == 0) {
    unawaited_failure_id_ = task.unawaited_error.record(error);
  }
}

// Called with the execution lock, when the current call raises.
void Communicator::mark_failure_raised() {
  if (!coordinator_->has_failed()) return;
  const std::lock_guard lock(mutex_);
  is_failure_raised_ = true;
  mark_error_raised(unawaited_failure_id_);
}

void Communicator::wait(Task& task, aclrtStream stream) {
  const auto is_done = [&task] { return task.done.load(std::memory_order_acquire); };
  if (!is_done()) {
    check_not_inherited();
    abort_if_interrupted([&] { get_task_queue().run_until(is_done); });
  }
  if (task.error) raise_task_error(task);
  if (!task.completion) return;
  if (!task.completion->done.load(std::memory_order_acquire)) {
    check_not_inherited();
    const ContextScope scope(device_->acl, device_->context);
    if (task.completion->kernel->try_add_waiter(stream ? stream : task.call.stream)) return;
  }
  wait(*task.completion);
}

bool Communicator::is_completed(const Task& task) const {
  return task.done.load(std::memory_order_acquire) && (!task.completion || is_completed(*task.completion));
}

void Communicator::raise_task_error(const Task& task) {
  if (!is_inherited()) {
    // An error that was not recorded repeats the failure that broke the communicator.
    const std::lock_guard lock(mutex_);
    mark_error_raised(task.unawaited_error.id() ? task.unawaited_error.id() : unawaited_failure_id_);
  }
  std::rethrow_exception(task.error);
}

Error Communicator::reject(const Call& call, const Error& reason) {
  const CallLock lock = acquire_lock_for_call(call.operation);
  coordinator_->log().open(call);
  try {
    report_failures(
        [&] {
          coordinator_->begin_step(call);
          throw reason;
        },
        true);
  } catch (const Error& error) {
    mark_failure_raised();
    return error;
  }
  __builtin_unreachable();
}

void Communicator::begin_capture() {
  for (;;) {
    const CallLock lock = acquire_lock_for_call(Operation::Replay);
    const std::lock_guard state_lock(mutex_);
    if (capturing_thread_.load() != std::thread::id{}) {
      throw_unsupported(error_prefix_, ": this communicator is already capturing a graph");
    }
    if (has_unfinished_tasks()) continue;  // Another thread's new task must not be recorded.
    const ContextScope scope(device_->acl, device_->context);
    executor_->begin_capture();
    capturing_thread_ = std::this_thread::get_id();
    return;
  }
}

std::unique_ptr<Graph> Communicator::end_capture() {
  const CallLock lock = acquire_lock();
  check_open(Operation::Replay);
  capturing_thread_ = std::thread::id{};
  const ContextScope scope(device_->acl, device_->context);
  return executor_->end_capture();
}

void Communicator::set_timeout(double seconds) {
  check_not_inherited();
  if (!(seconds > 0)) throw_bad_value("timeout must be positive, not ", seconds);
  const std::lock_guard lock(mutex_);
  timeout_seconds_ = seconds;
  if (coordinator_) coordinator_->set_timeout(seconds);
}

void Communicator::abort(std::string_view reason) noexcept {
  if (is_inherited()) return;
  const std::lock_guard lock(mutex_);
  if (coordinator_) coordinator_->abort(reason);
}

void Communicator::close(bool at_exit) {
  if (is_inherited()) return;
  const bool has_device_tasks = device_queue_ && has_unfinished_tasks();
  if ((has_device_tasks ? *device_queue_ : queue_).is_locked_by_this_thread()) {
    return abort("it closed the communicator during a call");
  }
  if (at_exit && !has_device_tasks && queue_.is_locked_by_another_user_thread())
    abort("its process is exiting");
  {
    const std::lock_guard lock(mutex_);  // No task is submitted after this.
    is_closing_ = true;
  }
  {
    const ExecutionLock lock = abort_if_interrupted([&] {
      get_task_queue().run_until([&] { return !has_unfinished_tasks(); });
      return ExecutionLock(queue_);
    });
    if (!coordinator_) return;
    abort_if_interrupted([&] { coordinator_->wait_for_stragglers(); });
    disconnect(at_exit ? Clock::duration{} : kCloseTimeout);
  }
  queue_.stop_worker();
}

void Communicator::disconnect(Clock::duration timeout) {
  const Failure* const failure = coordinator_->get_failure();
  const bool was_interrupted =
      failure && failure->kind == ErrorKind::PeerLost && failure->origin == coordinator_->config().rank;
  if (was_interrupted || coordinator_->has_aborted() || (failure && failure->kind == ErrorKind::Timeout)) {
    timeout = {};
  }

  std::vector<CallRecord> calls = get_history();
  std::unique_ptr<Coordinator> coordinator;
  {
    const std::lock_guard lock(mutex_);
    final_state_ = get_state_locked();
    final_state_.closed = true;
    final_history_ = std::move(calls);
    coordinator = std::move(coordinator_);
    capturing_thread_ = std::thread::id{};
  }
  coordinator->mark_closed();
  composer_.reset();
  if (!workspace_) return;

  // Each resource is released even if an earlier release fails.
  std::exception_ptr first_error;
  const auto try_release = [&](auto release) {
    try {
      release();
    } catch (const Error& error) {
      if (!first_error) first_error = std::make_exception_ptr(add_context(error, "close"));
    }
  };
  std::optional<ContextScope> scope;
  try_release([&] { scope.emplace(device_->acl, device_->context); });
  if (const std::unique_ptr<Executor> executor = std::move(executor_))
    try_release([&] { executor->close(); });
  try_release([&] { Workspace::release(std::move(workspace_), timeout, check_signals_); });
  if (first_error) std::rethrow_exception(first_error);
}

Communicator::State Communicator::get_state() const {
  if (is_inherited()) return {.closed = true, .broken = false, .failure_origin = {}};
  const std::lock_guard lock(mutex_);
  return get_state_locked();
}

Communicator::State Communicator::get_state_locked() const {
  if (!coordinator_) return final_state_;
  if (const Failure* failure = coordinator_->get_failure()) return {false, true, failure->origin};
  if (coordinator_->has_aborted()) return {false, true, coordinator_->config().rank};
  return {};
}

std::vector<CallRecord> Communicator::get_history() const {
  check_not_inherited();
  const std::lock_guard lock(mutex_);
  return coordinator_ ? coordinator_->log().get_history() : final_history_;
}

uint64_t trim_cache() {
  Workspace::free_deferred();  // First, as a workspace may hold pooled arrays.
  return Device::trim_all();
}

}  // namespace aiv
