#include "mock_acl/execution/event.h"

namespace aiv::mock {
namespace {

// The flags that give an event a hardware id. ACL's headers have no name for 4.
constexpr uint32_t kWaitableFlags = ACL_EVENT_SYNC | 4;

struct StreamBlocks {
  std::mutex mutex;
  std::map<uint64_t, std::shared_ptr<EventRecord>> records;
};

uint64_t submit_event_task(Stream& stream, Task::Kind kind, const std::shared_ptr<EventRecord>& record) {
  return stream.submit([&](Task& task) {
    stream.require_not_capturing();  // Another thread may have begun a capture since the caller checked.
    task.kind = kind;
    task.record = record;
  });
}

}  // namespace

std::shared_ptr<Capture> Event::State::get_open_capture() const {
  std::shared_ptr<Capture> capture = captured.capture.lock();
  return capture && !capture->ended ? capture : nullptr;
}

void Event::State::require_host_access() const {
  if (get_open_capture())
    throw_acl_error(ACL_ERROR_RT_EVENT_CAPTURED, "the event is recorded in a capture that has not ended");
  if (const Context* owner = table<Context>().find(context)) owner->require_running();
}

Event::State Event::get_state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

void Event::open(const Context& context, uint32_t flags) {
  const std::lock_guard lock(mutex_);
  state_ = {context.handle, (flags & kWaitableFlags) != 0, nullptr, {}};
}

void Event::record(Stream& stream) {
  if (const std::shared_ptr<Capture> capture = stream.get_capture()) {
    const std::scoped_lock lock(mutex_, capture->mutex);
    if (state_.is_waitable) state_.captured = {capture, &stream, capture->count_task(&stream)};
    return;
  }
  stream.context().require_running();
  const auto record = std::make_shared<EventRecord>();
  record->stream = &stream;
  record->sequence_number = submit_event_task(stream, Task::Kind::Record, record);
  const std::lock_guard lock(mutex_);
  state_.latest = record;
}

void Event::join_capture(Stream& stream, const std::shared_ptr<Capture>& capture,
                         const CapturedRecord& record) {
  if (stream.is_default()) {
    throw_acl_error(ACL_ERROR_RT_STREAM_CAPTURE_IMPLICIT,
                    "the default stream cannot wait for an event that is recorded in a capture");
  }
  stream.with_capture([&](std::shared_ptr<Capture>& current) {
    if (current && current != capture) {
      current->invalidated = capture->invalidated = true;
      throw_acl_error(ACL_ERROR_STREAM_CAPTURE_CONFLICT,
                      "the event and the stream are in different captures");
    }
    const std::lock_guard lock(capture->mutex);
    capture->count_task(&stream);
    current = capture;
    Capture::Member& source = capture->members[record.stream];
    source.awaited_count = std::max(source.awaited_count, record.task_count);
    if (&stream == capture->origin) source.joined_count = std::max(source.joined_count, record.task_count);
  });
}

void Event::enqueue_wait(Stream& stream) {
  const State state = get_state();
  if (!state.is_waitable)
    throw_acl_error(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the event was created without ACL_EVENT_SYNC");
  if (const auto capture = state.get_open_capture()) return join_capture(stream, capture, state.captured);
  if (!state.latest) return;
  if (stream.capturing()) {
    throw_acl_error(ACL_ERROR_RT_CAPTURE_DEPENDENCY,
                    "a capturing stream cannot wait for an event that is recorded outside its capture");
  }
  stream.context().require_running();
  if (state.latest->state != EventRecord::State::Complete)
    submit_event_task(stream, Task::Kind::Wait, state.latest);
}

bool Event::poll() {
  const State state = get_state();
  state.require_host_access();
  if (!state.latest) return true;
  Stream::advance_record(*state.latest);
  state.require_host_access();
  return state.latest->state != EventRecord::State::Pending;
}

bool Event::synchronize(int32_t timeout_ms) {
  const State state = get_state();
  state.require_host_access();
  if (!state.latest || state.latest->state != EventRecord::State::Pending) return true;
  const bool finished = state.latest->stream->run_until(state.latest->sequence_number, timeout_ms);
  if (state.latest->state == EventRecord::State::Aborted)
    throw_acl_error(ACL_ERROR_RT_STREAM_ABORT, "the stream on which the event is recorded was aborted");
  state.require_host_access();
  return finished;
}

uint64_t block_stream(Stream& stream) {
  const auto record = std::make_shared<EventRecord>();
  submit_event_task(stream, Task::Kind::Wait, record);
  StreamBlocks& blocks = per_process<StreamBlocks>();
  const std::lock_guard lock(blocks.mutex);
  return blocks.records.emplace(next_handle_serial++, record).first->first;
}

void unblock_stream(uint64_t id) {
  StreamBlocks& blocks = per_process<StreamBlocks>();
  const std::lock_guard lock(blocks.mutex);
  if (const auto entry = blocks.records.extract(id)) entry.mapped()->state = EventRecord::State::Complete;
}

}  // namespace aiv::mock
