#include "communicator/peers/liveness.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "support/backoff.h"
#include "support/hash.h"
#include "support/per_process.h"

namespace aiv {
namespace {

struct Registry {
  const uint64_t process_token = hash_of(getpid(), Clock::now().time_since_epoch().count());
  std::mutex mutex;
  std::vector<std::weak_ptr<LivenessFile>> files;  // Oldest first.
};

struct flock make_record_lock(uint32_t index) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = index;
  lock.l_len = 1;
  return lock;
}

}  // namespace

uint64_t get_process_token() { return per_process<Registry>().process_token; }

LivenessFile::~LivenessFile() { close(fd_); }

bool LivenessFile::try_lock(uint32_t index) {
  struct stat status;
  struct flock lock = make_record_lock(index);
  if (fstat(fd_, &status) != 0 || fcntl(fd_, F_SETLK, &lock) != 0) return false;
  id_ = hash_of(status.st_dev, status.st_ino) | 1;
  return true;
}

bool LivenessFile::is_unlocked(uint32_t index) const {
  struct flock lock = make_record_lock(index);
  return fcntl(fd_, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

void LivenessFile::register_processes(std::vector<uint64_t> tokens) {
  Registry& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  tokens_ = std::move(tokens);
  std::erase_if(registry.files, [](const auto& file) { return file.expired(); });
  registry.files.push_back(weak_from_this());
}

uint32_t LivenessFile::find_index(uint64_t token) const {
  return static_cast<uint32_t>(std::ranges::find(tokens_, token) - tokens_.begin());
}

std::shared_ptr<LivenessFile> LivenessFile::find(std::span<const uint64_t> tokens) {
  Registry& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  for (const std::weak_ptr<LivenessFile>& entry : registry.files) {
    const std::shared_ptr<LivenessFile> file = entry.lock();
    const auto has_locked = [&](uint64_t token) { return file->find_index(token) < file->tokens_.size(); };
    if (file && std::ranges::all_of(tokens, has_locked)) return file;
  }
  return nullptr;
}

}  // namespace aiv
