// The one stream on which all communicators of a device launch, where kernels cannot address host memory.
//
// Two AIV kernels that wait for their peers can deadlock if the ranks start them in different orders, so a
// device runs one call at a time. The user's streams are ordered with this one by events only.
#pragma once

#include <memory>
#include <mutex>

#include "communicator/device/event.h"

namespace aiv {

// A kernel whose call has returned. Any thread may use it.
class PendingKernel {
 public:
  PendingKernel(const Device& device, aclrtStream stream, std::shared_ptr<void> storage)
      : end_(std::make_shared<Event>(device, stream)), storage_(std::move(storage)) {}

  const std::shared_ptr<const Event>& end() const { return end_; }

  // Makes `stream` wait for the kernel. Returns false, and does nothing, if the kernel has failed.
  bool try_add_waiter(aclrtStream stream);

  // Marks the kernel as failed. Returns whether its stream may be aborted, which would hang any waiter.
  bool mark_failed();

  // The owner of the tensors that the kernel accesses. Needs the device's ExecutionLock.
  std::shared_ptr<void> take_storage() { return std::move(storage_); }

 private:
  const std::shared_ptr<const Event> end_;
  std::shared_ptr<void> storage_;
  std::mutex mutex_;
  bool has_waiter_ = false;
  bool has_failed_ = false;
};

// Apart from `get`, its functions need the device's ExecutionLock. All need the device's context.
class SideStream {
 public:
  // It lives as long as the process.
  static SideStream& get(const Device& device);

  aclrtStream handle() const { return handle_; }

  // Leaves a failed kernel to end or time out on the device, and keeps its tensors until then.
  void abandon(PendingKernel& kernel);

  // Returns whether no abandoned kernel is running. If one has ended, discards its error and its tensors.
  bool try_reclaim();

 private:
  explicit SideStream(const Acl& acl);

  const Acl& acl_;
  const aclrtStream handle_;
  std::shared_ptr<const Event> abandoned_end_;
  std::shared_ptr<void> abandoned_storage_;
};

aclrtStream create_stream(const Acl& acl);

}  // namespace aiv
