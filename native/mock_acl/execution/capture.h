// The state of a graph capture, shared by the stream that began it and those that joined it through events.
#pragma once

#include <thread>

#include "mock_acl/execution/task.h"

namespace aiv::mock {

// Tasks are kept in the order of their submission, which satisfies every dependency between the streams. So a
// graph is one sequence, and needs no record or wait tasks. `mutex` is taken after a stream's locks.
struct Capture {
  struct Member {
    uint64_t task_count = 0;  // Records and waits count too.

    // The `task_count` at the latest record for which any stream has waited, and for which the origin has.
    uint64_t awaited_count = 0;
    uint64_t joined_count = 0;
  };

  aclmdlRI graph = nullptr;
  aclmdlRICaptureMode mode{};
  std::thread::id thread;
  Stream* origin = nullptr;
  std::atomic<bool> invalidated{false};
  std::atomic<bool> ended{false};

  std::mutex mutex;
  std::map<Stream*, Member> members;
  std::vector<Task> tasks;

  // Counts a task of `stream`, and returns the new count. Needs `mutex`.
  uint64_t count_task(Stream* stream) {
    if (invalidated || ended)
      throw_acl_error(ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED, "the capture is invalidated");
    return ++members[stream].task_count;
  }

  // CANN's rule: each other stream ends with a record that is awaited, and the origin awaits one of those.
  bool is_joined() const {
    bool has_other_streams = false, origin_waits = false;
    for (const auto& [stream, member] : members) {
      if (stream == origin) continue;
      if (member.awaited_count != member.task_count) return false;
      has_other_streams = true;
      origin_waits |= member.joined_count == member.task_count;
    }
    return origin_waits || !has_other_streams;
  }
};

}  // namespace aiv::mock
