#include "mock_acl/execution/graph.h"

namespace aiv::mock {
namespace {

constexpr int32_t kReplayWaitMs = 10'000;

void discard_graph(aclmdlRI handle) {
  table<Graph>().destroy(handle, [](Graph& graph) {
    const std::lock_guard lock(graph.mutex);
    graph.complete = false;
    graph.tasks = std::vector<Task>();
    graph.last_replays.clear();
  });
}

// Takes every stream out of the capture, which no longer changes. Returns false if it had already ended.
bool close_capture(const std::shared_ptr<Capture>& capture) {
  {
    const std::lock_guard lock(capture->mutex);
    if (capture->ended.exchange(true)) return false;
  }
  for (const auto& [stream, member] : capture->members) {
    stream->with_capture([&](std::shared_ptr<Capture>& current) {
      if (current == capture) current.reset();
    });
  }
  return true;
}

// The caller holds the graph's mutex.
void require_usable(const Graph& graph) {
  if (graph.context != &current_context()) {
    throw_acl_error(ACL_ERROR_RT_MODEL_CONTEXT, "the graph belongs to another context");
  }
  if (!graph.complete) throw_acl_error(ACL_ERROR_RT_MODEL_CAPTURED, "the graph is still being captured");
}

}  // namespace

void begin_capture(Stream& stream, aclmdlRICaptureMode mode) {
  if (stream.is_default())
    throw_acl_error(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the default stream cannot capture");
  stream.with_capture([&](std::shared_ptr<Capture>& capture) {
    stream.require_not_capturing();
    const auto begun = std::make_shared<Capture>();
    begun->mode = mode;
    begun->thread = std::this_thread::get_id();
    begun->origin = &stream;
    begun->members[&stream] = {};
    const Graph& graph = table<Graph>().create([&](Graph& created) {
      created.context = &stream.context();
      created.complete = false;
    });
    begun->graph = graph.handle;
    capture = begun;
  });
}

aclmdlRI end_capture(Stream& stream) {
  const std::shared_ptr<Capture> capture = stream.get_capture();
  if (capture && capture->origin != &stream)
    throw_acl_error(ACL_ERROR_RT_STREAM_CAPTURE_UNMATCHED, "another stream began the capture");
  if (!capture || !close_capture(capture))
    throw_acl_error(ACL_ERROR_RT_STREAM_NOT_CAPTURED, "the stream is not capturing");

  const auto reject = [&](aclError code, const char* reason) {
    discard_graph(capture->graph);
    throw_acl_error(code, reason);
  };
  if (capture->mode != ACL_MODEL_RI_CAPTURE_MODE_RELAXED && capture->thread != std::this_thread::get_id())
    reject(ACL_ERROR_RT_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
  if (capture->invalidated) reject(ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED, "the capture is invalidated");
  if (!capture->is_joined())
    reject(ACL_ERROR_RT_STREAM_UNJOINED,
           "a stream of the capture is not joined back to the one that began it");

  Graph& graph = table<Graph>().at(capture->graph);
  const std::lock_guard lock(graph.mutex);
  graph.tasks = std::move(capture->tasks);
  graph.complete = true;
  return capture->graph;
}

void replay_graph(aclmdlRI handle, Stream& stream) {
  Graph& graph = table<Graph>().at(handle);
  stream.require_not_capturing();
  const std::lock_guard lock(graph.mutex);
  require_usable(graph);
  stream.context().require_running();
  graph.last_replays[&stream] = stream.replay(graph.tasks);
}

void destroy_graph(aclmdlRI handle) {
  Graph& graph = table<Graph>().at(handle);
  {
    const std::lock_guard lock(graph.mutex);
    require_usable(graph);
    for (const auto& [stream, sequence_number] : graph.last_replays) {
      if (!stream->run_until(sequence_number, kReplayWaitMs)) {
        throw_acl_error(ACL_ERROR_RT_MODEL_RUNNING, "a replay is still running after ", kReplayWaitMs / 1000,
                        " s");
      }
    }
  }
  discard_graph(handle);
}

void discard_graphs(const Context& context) {
  table<Graph>().for_each([&](const Graph& graph) {
    if (void* live = graph.handle; live && graph.context == &context) discard_graph(live);
  });
}

void require_no_capture(const Context& context, aclError code) {
  if (thread_capture_mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED) return;
  table<Stream>().for_each([&](Stream& stream) {
    const std::shared_ptr<Capture> capture = stream.capturing() ? stream.get_capture() : nullptr;
    if (!capture || capture->mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED) return;
    const bool is_global = capture->mode == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL &&
                           thread_capture_mode == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
    const bool forbids =
        is_global ? &stream.context() == &context : capture->thread == std::this_thread::get_id();
    if (forbids) throw_acl_error(code, "a synchronous copy or fill is not allowed during this capture");
  });
}

}  // namespace aiv::mock
