#include "mock_acl/execution/stream.h"

#include "mock_acl/memory/transfer.h"

namespace aiv::mock {
namespace {

constexpr uint32_t kMaxStreamsPerDevice = 1984;
constexpr uint64_t kMaxTimeoutSteps = 254;

// Slices between clock reads while a kernel advances, so that a short kernel never reads the clock.
constexpr unsigned kSlicesPerClockRead = 8;

// The device rounds a timeout up to whole steps.
std::chrono::nanoseconds round_timeout(uint64_t requested_us) {
  const uint64_t step_ns = hardware().timeout_step_ns;
  const uint64_t longest_ns = kMaxTimeoutSteps * step_ns;
  return std::chrono::nanoseconds(requested_us > longest_ns / 1000 ? longest_ns
                                                                   : round_up(requested_us * 1000, step_ns));
}

// As on CANN, it runs on another thread, so it may block, on Python's GIL for example, with no lock held.
std::shared_ptr<EventRecord> start_host_function(const Task& task) {
  const auto record = std::make_shared<EventRecord>();
  const bool started =
      start_background_thread([record, function = task.host_function, argument = task.host_argument] {
        function(argument);
        record->state = EventRecord::State::Complete;
      });
  if (!started)
    throw_acl_error(ACL_ERROR_RT_RESOURCE_ALLOC_FAIL, "cannot start a thread for a host function");
  return record;
}

Worker::Activity progress_streams(Clock::time_point now, Clock::duration idle_threshold) {
  Worker::Activity activity = Worker::Activity::Idle;
  table<Stream>().for_each(
      [&](Stream& stream) { activity = std::max(activity, stream.progress_if_idle(now, idle_threshold)); });
  return activity;
}

struct StreamWorker : Worker {
  StreamWorker() : Worker(progress_streams, is_any_stream_busy) {}
};

}  // namespace

Worker& Stream::get_worker() { return per_process<StreamWorker>(); }

// Starts at the first update(), which is called only after a wait has stopped spinning.
class Stream::Deadline {
 public:
  explicit Deadline(int32_t timeout_ms) : timeout_ms_(timeout_ms) {}

  void update(Clock::time_point now) {
    if (start_ == Clock::time_point{}) start_ = now;
    passed_ = timeout_ms_ != kNoLimit && now - start_ >= std::chrono::milliseconds(timeout_ms_);
  }

  bool passed() const { return passed_; }

 private:
  const int32_t timeout_ms_;
  Clock::time_point start_{};
  bool passed_ = false;
};

void Stream::open(Context& context, const StreamOptions& options) {
  const auto running = interrupt();
  const std::lock_guard lock(submit_lock_);
  context_ = &context;
  overflow_check = user_tag = cache_op_info = 0;
  priority = options.priority;
  failed_ = false;
  backoff_ = {};
  host_.open(options.fast_launch, options.is_default ? 0 : hardware().vector_cores.load());
  open_ = true;
}

void Stream::close() {
  with_capture([&](std::shared_ptr<Capture>& capture) {
    capture.reset();
    open_ = false;
  });
  run_until(queue_.submitted(), kNoLimit);
  const auto running = interrupt();
  const std::lock_guard lock(submit_lock_);
  host_.close();
  queue_.free_unused_nodes();
}

void Stream::wait_for_capacity() {
  if (!capturing()) run_until(queue_.submitted() - kMaxPendingTasks + 1, kNoLimit);
}

void Stream::capture_task(const std::function<void(Task&)>& fill) {
  Task task;
  fill(task);
  const std::lock_guard lock(capture_->mutex);
  capture_->count_task(this);
  capture_->tasks.push_back(std::move(task));
}

uint64_t Stream::replay(std::span<const Task> tasks) {
  if (queue_.pending() >= kMaxPendingTasks) wait_for_capacity();
  std::unique_lock lock(submit_lock_);
  require_open();
  require_not_capturing();
  for (const Task& task : tasks) push_task([&](Task& copy) { copy = task; });
  const uint64_t sequence_number = queue_.submitted();
  lock.unlock();
  last_task_was_captured = false;
  worker_.notify();
  return sequence_number;
}

inline void Stream::count_waiter() {
  waits_.store(waits_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

std::unique_lock<SpinLock> Stream::interrupt() {
  ++interrupters_;
  std::unique_lock lock(run_lock_);
  --interrupters_;
  return lock;
}

[[gnu::always_inline]] inline void Stream::finish_task() {
  kernel_started_ = false;
  kernel_seen_at_ = {};
  if (held_cores_ != 0) [[unlikely]]
    context().busy_cores -= std::exchange(held_cores_, 0);
  host_.release_stale();
  queue_.pop();
}

void Stream::record_failure(AclFailure failure) {
  if (context().stop_on_failure) return context().stop(failure);
  const std::lock_guard lock(submit_lock_);
  if (!failed_) failure_ = std::move(failure);
  failed_ = true;
}

void Stream::throw_failure() {
  const std::lock_guard lock(submit_lock_);
  failed_ = false;
  throw failure_;
}

template <typename Condition>
bool Stream::try_run_while(Condition condition) {
  constexpr unsigned kMaxSlices = 16;
  if (queue_.pending() == 0 || interrupters_ > 0) return false;
  const std::unique_lock running(run_lock_, std::try_to_lock);
  bool advanced = false;
  for (unsigned slice = 0; running && slice < kMaxSlices && queue_.pending() > 0 && condition(); ++slice) {
    const Step step = run_one_slice();
    advanced |= step != Step::Blocked;
    if (step != Step::Done) break;
  }
  return advanced;
}

bool Stream::advance_record(const EventRecord& record) {
  const auto is_pending = [&] { return record.state == EventRecord::State::Pending; };
  return record.stream && is_pending() && record.stream->try_run_while(is_pending);
}

// An aborted record never completes, so its waiters stay blocked until they are aborted too.
[[gnu::noinline]] Step Stream::run_without_kernel(Task& task) {
  if (task.kind == Task::Kind::Record) {
    task.record->state = EventRecord::State::Complete;
  } else if (context().stopped()) {
    return Step::Done;
  } else if (task.kind == Task::Kind::Wait || task.kind == Task::Kind::HostFunction) {
    if (!task.record) task.record = start_host_function(task);
    const bool advanced = advance_record(*task.record);
    if (task.record->state != EventRecord::State::Complete) return advanced ? Step::Advanced : Step::Blocked;
  } else {
    const auto [to, from, bytes] = task.copy;
    Operand(to, bytes, true, "dst").copy_from(Operand(from, bytes, false, "src"));
  }
  return Step::Done;
}

// Done means that the kernel may start. A device starts each kernel as soon as it can, whichever stream the
// host waits for, so earlier tasks of other streams run first.
[[gnu::noinline]] Step Stream::acquire_cores(const Task& task) {
  Context& own = context();
  bool advanced = false;
  table<Stream>().for_each([&](Stream& other) {
    if (&other == this || other.context_ != &own) return;
    advanced |= other.try_run_while([&] {
      return other.kernel_started_ || other.queue_.front().submission_index < task.submission_index;
    });
  });
  const uint32_t total = host_.core_count();
  const uint32_t needed = std::min(task.num_blocks, total);  // The kernel itself rejects too many blocks.
  for (uint32_t busy = own.busy_cores; busy + needed <= total;) {
    if (own.busy_cores.compare_exchange_weak(busy, busy + needed)) {
      held_cores_ = needed;
      return Step::Done;
    }
  }
  return advanced ? Step::Advanced : Step::Blocked;
}

[[gnu::always_inline]] inline Step Stream::begin(Task& task) {
  if (task.kind != Task::Kind::Launch) [[unlikely]]
    return run_without_kernel(task);
  if (context().stopped()) [[unlikely]]
    return Step::Done;
  if (task.function->handle.load(std::memory_order_relaxed) != task.function_handle) [[unlikely]]
    throw_acl_error(ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, "its binary was unloaded");
  if (limits_cores_) [[unlikely]] {
    if (const Step step = acquire_cores(task); step != Step::Done) return step;
  }
  kernel_started_ = true;
  return host_.start(task);
}

// Runs one slice of the first task. Done means that it has left the queue, perhaps by failing.
[[gnu::always_inline]] inline Step Stream::advance() {
  Task& task = queue_.front();
  const auto fail = [&](std::string_view reason) {
    record_failure(task.kind == Task::Kind::Launch
                       ? AclFailure{ACL_ERROR_RT_VECTOR_CORE_EXCEPTION,
                                    concat("kernel ", task.name, " faulted: ", reason)}
                       : AclFailure{ACL_ERROR_RT_SYS_DMA, concat("a queued task failed: ", reason)});
  };
  try {
    const Step step = kernel_started_ ? host_.call(task, Phase::Resume) : begin(task);
    if (step == Step::Advanced || step == Step::Blocked) return step;
    if (step != Step::Done) [[unlikely]]
      fail(host_.fault_reason().empty() ? "the kernel reported no reason" : host_.fault_reason());
  } catch (const AclFailure& failure) {
    fail(failure.reason);
  } catch (const std::bad_alloc&) {
    fail("out of memory");
  }
  finish_task();
  return Step::Done;
}

void Stream::cancel_kernel() {
  if (kernel_started_) host_.call(queue_.front(), Phase::Cancel);
}

void Stream::enforce_timeout(Clock::time_point now) {
  if (!kernel_started_) return;
  if (kernel_seen_at_ == Clock::time_point{}) kernel_seen_at_ = now;
  const Task& task = queue_.front();
  if (task.timeout_us == Task::kNoTimeout) return;
  const std::chrono::duration<double> limit = round_timeout(task.timeout_us);
  if (now - kernel_seen_at_ < limit) return;
  cancel_kernel();
  record_failure({ACL_ERROR_RT_VECTOR_CORE_TIMEOUT,
                  concat("kernel ", task.name, " timed out after ", limit.count(), " s")});
  finish_task();
  backoff_.reset();
}

[[gnu::always_inline]] inline void Stream::drive(uint64_t sequence_number, Deadline& deadline) {
  for (unsigned slices = 0; queue_.completed() < sequence_number;) {
    if (advance() == Step::Blocked) {
      if (!backoff_.pause()) continue;
    } else {
      backoff_.reset();
      if (++slices % kSlicesPerClockRead != 0) continue;
    }
    const Clock::time_point now = Clock::now();
    enforce_timeout(now);
    deadline.update(now);
    if (deadline.passed() || interrupters_.load(std::memory_order_relaxed) > 0) return;
  }
}

bool Stream::run_until(uint64_t sequence_number, int32_t timeout_ms) {
  Deadline deadline(timeout_ms);
  for (Backoff backoff; queue_.completed() < sequence_number; count_waiter()) {
    if (deadline.passed()) return false;
    if (interrupters_.load(std::memory_order_relaxed) == 0 && run_lock_.try_lock()) [[likely]] {
      const std::lock_guard running(run_lock_, std::adopt_lock);
      drive(sequence_number, deadline);
    } else if (backoff.pause()) {
      deadline.update(Clock::now());
    }
  }
  return true;
}

bool Stream::synchronize(int32_t timeout_ms) {
  require_not_capturing();
  context().require_running();
  const uint32_t aborts = aborts_.load(std::memory_order_acquire);
  const bool finished = run_until(queue_.submitted(), timeout_ms);
  if (aborts_.load(std::memory_order_relaxed) != aborts) [[unlikely]]
    throw_acl_error(ACL_ERROR_RT_STREAM_ABORT, "the stream was aborted");
  context().require_running();
  if (finished && failed_.load(std::memory_order_relaxed)) [[unlikely]]
    throw_failure();
  return finished;
}

Step Stream::run_one_slice() {
  if (queue_.pending() == 0) return Step::Done;
  const Step step = advance();
  if (step != Step::Blocked) backoff_.reset();
  enforce_timeout(Clock::now());
  return step;
}

bool Stream::poll() {
  require_not_capturing();
  if (const std::unique_lock running(run_lock_, std::try_to_lock); running) run_one_slice();
  context().require_running();
  return queue_.pending() == 0;
}

Stream::Activity Stream::progress_if_idle(Clock::time_point now, Clock::duration idle_threshold) {
  const uint32_t waits = waits_.load(std::memory_order_relaxed);
  if (std::exchange(seen_.waits, waits) != waits) seen_.waited_at = now;
  const uint64_t submitted = queue_.submitted();
  const bool used = std::exchange(seen_.submitted, submitted) != submitted;
  if (queue_.pending() == 0) return used ? Activity::InUse : Activity::Idle;
  if (now - seen_.waited_at < idle_threshold || interrupters_ > 0) return Activity::InUse;
  const std::unique_lock running(run_lock_, std::try_to_lock);
  if (!running) return Activity::InUse;
  return run_one_slice() == Step::Blocked ? Activity::Blocked : Activity::Advanced;
}

void Stream::abort() {
  const auto running = interrupt();
  if (const std::shared_ptr<Capture> capture = get_capture()) capture->invalidated = true;
  const uint64_t dropped = queue_.pending();
  if (dropped == 0) return;
  ++aborts_;
  cancel_kernel();
  for (uint64_t index = 0; index < dropped; ++index) {
    if (const Task& task = queue_.front(); task.kind == Task::Kind::Record)
      task.record->state = EventRecord::State::Aborted;
    finish_task();
  }
  backoff_.reset();
}

bool Stream::is_busy() {
  const std::lock_guard lock(submit_lock_);
  return queue_.pending() > 0;
}

std::unique_lock<SpinLock> Stream::pause(std::set<uint64_t>& shared_addresses) {
  auto running = interrupt();
  if (kernel_started_)
    shared_addresses.insert(host_.shared_addresses().begin(), host_.shared_addresses().end());
  return running;
}

void Stream::release_stale_mappings() {
  const auto running = interrupt();
  if (!kernel_started_) host_.release_stale();
}

Stream& create_stream(Context& context, const StreamOptions& options) {
  return table<Stream>().create([&](Stream& stream) {
    if (context.stream_count >= kMaxStreamsPerDevice) {
      throw_acl_error(ACL_ERROR_RT_NO_STREAM_RESOURCE, "a device has at most ", kMaxStreamsPerDevice,
                      " streams");
    }
    stream.open(context, options);
    ++context.stream_count;
  });
}

bool destroy_stream(aclrtStream handle) {
  return table<Stream>().destroy(handle, [](Stream& stream) {
    stream.close();
    --stream.context().stream_count;
  });
}

void release_stale_mappings() {
  table<Stream>().for_each([](Stream& stream) { stream.release_stale_mappings(); });
}

bool is_any_stream_busy() {
  bool busy = false;
  table<Stream>().for_each([&](Stream& stream) { busy = busy || stream.is_busy(); });
  return busy;
}

}  // namespace aiv::mock
