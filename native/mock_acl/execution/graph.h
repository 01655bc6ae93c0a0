// Graphs: tasks captured from a stream, to be replayed.
#pragma once

#include "mock_acl/execution/stream.h"

namespace aiv::mock {

struct Graph : HandleTarget {
  static constexpr char kName[] = "graph";

  std::mutex mutex;
  std::atomic<const Context*> context;
  bool complete;  // Its capture has ended.
  std::vector<Task> tasks;
  std::map<Stream*, uint64_t> last_replays;  // The sequence number on each stream.
};

// Which captures restrict this thread: all but relaxed ones, only its own, or none.
inline constinit thread_local aclmdlRICaptureMode thread_capture_mode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;

void begin_capture(Stream& stream, aclmdlRICaptureMode mode);
aclmdlRI end_capture(Stream& stream);
void replay_graph(aclmdlRI graph, Stream& stream);
void destroy_graph(aclmdlRI graph);
void discard_graphs(const Context& context);

// Rejects a synchronous copy or fill while an open capture forbids this thread to make one.
void require_no_capture(const Context& context, aclError code = ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT);

}  // namespace aiv::mock
