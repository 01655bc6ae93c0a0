#pragma once

#include "communicator/device/device.h"

namespace aiv {

// An ACL event that has been recorded on a stream. All but the destructor need the device's context.
class Event {
 public:
  Event(const Device& device, aclrtStream stream);
  ~Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  // Makes the tasks that are queued on `stream` from now on wait for the event. The host does not wait.
  void block(aclrtStream stream) const;

  // A query fails once the context has failed, and then no task runs any more.
  bool is_pending() const;

 private:
  const Device& device_;
  const uint32_t fork_generation_;
  aclrtEvent handle_ = nullptr;
};

// Whether the tasks queued on `stream` are recorded into a graph instead of running.
bool is_stream_capturing(const Acl& acl, aclrtStream stream);

}  // namespace aiv
