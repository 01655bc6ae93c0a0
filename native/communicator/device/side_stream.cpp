#include "communicator/device/side_stream.h"

#include <map>

#include "support/per_process.h"

namespace aiv {
namespace {

struct SideStreams {
  std::mutex mutex;
  std::map<const Device*, SideStream*> by_device;
};

}  // namespace

bool PendingKernel::try_add_waiter(aclrtStream stream) {
  const std::lock_guard lock(mutex_);
  if (has_failed_) return false;
  end_->block(stream);
  has_waiter_ = true;
  return true;
}

bool PendingKernel::mark_failed() {
  const std::lock_guard lock(mutex_);
  has_failed_ = true;
  return !has_waiter_;
}

aclrtStream create_stream(const Acl& acl) {
  aclrtStream stream = nullptr;
  AIV_ACL(acl, aclrtCreateStreamWithConfig, &stream, 0, ACL_STREAM_FAST_LAUNCH | ACL_STREAM_FAST_SYNC);
  return stream;
}

SideStream::SideStream(const Acl& acl) : acl_(acl), handle_(create_stream(acl)) {}

SideStream& SideStream::get(const Device& device) {
  SideStreams& streams = per_process<SideStreams>();
  const std::lock_guard lock(streams.mutex);
  SideStream*& stream = streams.by_device[&device];
  if (!stream) stream = new SideStream(device.acl);
  return *stream;
}

void SideStream::abandon(PendingKernel& kernel) {
  abandoned_end_ = kernel.end();
  abandoned_storage_ = kernel.take_storage();
}

bool SideStream::try_reclaim() {
  if (!abandoned_end_) return true;
  if (abandoned_end_->is_pending()) return false;
  if (acl_.aclrtSynchronizeStream(handle_) != ACL_SUCCESS) acl_.aclGetRecentErrMsg();
  abandoned_end_.reset();
  abandoned_storage_.reset();
  return true;
}

}  // namespace aiv
