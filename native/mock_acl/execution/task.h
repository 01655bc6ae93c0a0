#pragma once

#include <memory>
#include <vector>

#include "mock_acl/execution/binary.h"

namespace aiv::mock {

// One aclrtRecordEvent: a position in a stream, for which other streams and the host can wait.
struct EventRecord {
  enum class State { Pending, Complete, Aborted };

  std::atomic<State> state{State::Pending};
  Stream* stream = nullptr;      // Null if the host completes the record, as for aclmockBlockStream.
  uint64_t sequence_number = 0;  // For Stream::run_until.
};

// One entry of a stream's queue. Tasks are reused, so the members of other kinds hold stale values.
struct Task {
  enum class Kind : uint32_t { Launch, Copy, Record, Wait, HostFunction };
  static constexpr uint64_t kNoTimeout = 0;

  Kind kind = Kind::Launch;
  uint64_t submission_index = 0;  // Orders the tasks of all streams of a device. Strict mode only.

  const Function* function = nullptr;
  aclrtFuncHandle function_handle = nullptr;  // Differs from `function->handle` once the binary is unloaded.
  const char* name = nullptr;
  Kernel kernel = nullptr;
  uint32_t num_blocks = 0;
  uint32_t args_bytes = 0;
  uint64_t timeout_us = kNoTimeout;  // As requested, before rounding.
  std::vector<uint64_t> args;        // May be longer than `args_bytes`.
  std::vector<aclrtPlaceHolderInfo> placeholders;

  struct Copy {
    uint64_t to, from, bytes;
  } copy{};

  aclrtHostFunc host_function = nullptr;
  void* host_argument = nullptr;

  std::shared_ptr<EventRecord> record;  // For a host function, null until it starts.
};

}  // namespace aiv::mock
