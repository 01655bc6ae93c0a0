// Reusable events, as aclrtCreateEventExWithFlag creates them.
#pragma once

#include "mock_acl/execution/stream.h"

namespace aiv::mock {

class Event : public HandleTarget {
 public:
  static constexpr char kName[] = "event";

  void open(const Context& context, uint32_t flags);
  void record(Stream& stream);

  // Makes `stream` wait for the latest record. Later records do not affect the wait.
  void enqueue_wait(Stream& stream);

  // Both return whether the latest record has completed. So has an event that was never recorded.
  bool poll();
  bool synchronize(int32_t timeout_ms);

 private:
  // The latest record in a capture. It does not replace the latest record outside captures.
  struct CapturedRecord {
    std::weak_ptr<Capture> capture;
    Stream* stream = nullptr;
    uint64_t task_count = 0;
  };

  struct State {
    aclrtContext context = nullptr;
    bool is_waitable = false;
    std::shared_ptr<EventRecord> latest;
    CapturedRecord captured;

    std::shared_ptr<Capture> get_open_capture() const;
    void require_host_access() const;
  };

  State get_state() const;
  static void join_capture(Stream& stream, const std::shared_ptr<Capture>& capture,
                           const CapturedRecord& record);

  mutable std::mutex mutex_;
  State state_;
};

// Queues a task that blocks `stream` until unblock_stream() is called with the returned id.
uint64_t block_stream(Stream& stream);
void unblock_stream(uint64_t id);

}  // namespace aiv::mock
