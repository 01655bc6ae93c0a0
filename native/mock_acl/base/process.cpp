#include "mock_acl/base/process.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "mock_acl/base/errors.h"
#include "mock_acl/base/system.h"
#include "support/units.h"

namespace aiv::mock {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;

// What a forked child must release. The mutex is held during a fork, so the child sees a consistent state.
struct ForkResources {
  std::mutex mutex;
  std::vector<std::atomic<void*>*> slots;
  std::vector<void*> instances;  // A parent's too, which leak checkers would otherwise report.
  std::set<const Mapping*> mappings;
  std::set<int> descriptors;
  std::map<std::byte*, InheritedRange> inherited_ranges;
  std::vector<std::shared_ptr<void>> inherited_resources;
  uint64_t identity = generate_random_word();
};

ForkResources* fork_resources;

void make_inaccessible(std::byte* begin, std::byte* end) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  const auto bytes = static_cast<size_t>(end - begin);
  // Even a replacement fails in a process that is already above RLIMIT_AS.
  if (bytes != 0 && mmap(begin, bytes, PROT_NONE, kFlags, -1, 0) == MAP_FAILED) munmap(begin, bytes);
}

void keep_only_inherited_ranges() {
  const auto& ranges = fork_resources->inherited_ranges;
  for (const Mapping* mapping : fork_resources->mappings) {
    std::byte *next = mapping->data(), *const end = next + mapping->bytes();
    for (auto entry = ranges.lower_bound(next); entry != ranges.end() && entry->first < end; ++entry) {
      const InheritedRange& range = entry->second;
      if (range.copy) continue;
      make_inaccessible(next, range.data);
      next = range.data + range.bytes;
    }
    make_inaccessible(next, end);
  }
  for (const auto& [data, range] : ranges) {
    if (!range.copy) continue;
    mmap(data, range.bytes, kReadWrite, MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED, range.copy->get(),
         static_cast<off_t>(range.copy_offset));
  }
}

void finish_fork() {
  fork_resources->inherited_ranges.clear();
  const auto resources =
      std::exchange(fork_resources->inherited_resources, {});  // Destructors take the mutex.
  fork_resources->mutex.unlock();
}

void reset_in_child() {
  keep_only_inherited_ranges();
  for (const int fd : fork_resources->descriptors) close(fd);
  for (std::atomic<void*>* slot : fork_resources->slots) slot->store(nullptr);
  fork_resources->mappings.clear();
  fork_resources->descriptors.clear();
  fork_resources->slots.clear();
  fork_resources->identity = generate_random_word();
  finish_fork();
}

// Registered on loading, so that in a child it runs before the handlers of the mock's users.
[[gnu::constructor]] void register_fork_handlers() {
  fork_resources = new ForkResources;
  pthread_atfork([] { fork_resources->mutex.lock(); }, finish_fork, reset_in_child);
}

}  // namespace

void* detail::create_instance(std::atomic<void*>& slot, void* (*create)()) {
  const std::lock_guard lock(fork_resources->mutex);
  if (!slot.load()) {
    fork_resources->slots.push_back(&slot);
    slot.store(fork_resources->instances.emplace_back(create()));
  }
  return slot.load();
}

const uint64_t& process_identity() { return fork_resources->identity; }

void inherit_in_next_fork(std::span<const InheritedRange> ranges, std::shared_ptr<void> resources) {
  const std::lock_guard lock(fork_resources->mutex);
  fork_resources->inherited_resources.push_back(resources);
  for (const InheritedRange& range : ranges) fork_resources->inherited_ranges.emplace(range.data, range);
}

FileDescriptor::FileDescriptor(const std::function<int()>& open) {
  const std::lock_guard lock(fork_resources->mutex);
  fd_ = open();
  if (fd_ >= 0) fork_resources->descriptors.insert(fd_);
}

FileDescriptor::~FileDescriptor() {
  const std::lock_guard lock(fork_resources->mutex);
  if (fork_resources->descriptors.erase(fd_)) close(fd_);
}

bool FileDescriptor::read(void* to, uint64_t bytes, uint64_t offset) const {
  return pread(fd_, to, bytes, static_cast<off_t>(offset)) == static_cast<ssize_t>(bytes);
}

bool FileDescriptor::write(const void* from, uint64_t bytes, uint64_t offset) const {
  for (uint64_t done = 0; done < bytes;) {  // One call writes less than 2 GiB.
    const ssize_t written = pwrite(fd_, static_cast<const std::byte*>(from) + done, bytes - done,
                                   static_cast<off_t>(offset + done));
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return false;
    done += written;
  }
  return true;
}

Mapping::Mapping(const FileDescriptor& file, uint64_t offset, uint64_t bytes)
    : offset_(offset), bytes_(bytes) {
  const std::lock_guard lock(fork_resources->mutex);
  void* const data =
      mmap(nullptr, bytes, kReadWrite, MAP_SHARED | MAP_NORESERVE, file.get(), static_cast<off_t>(offset));
  if (data == MAP_FAILED) {
    const std::string reason = format_system_error(errno);

    throw_acl_error(ACL_ERROR_RT_MEMORY_ALLOCATION, "cannot map ", ceil_div(bytes, MiB),
                    " MiB of device memory: ", reason, describe_mapping_limit());
  }
  madvise(data, bytes, MADV_DONTDUMP);  // A core dump would commit every page.
  data_ = static_cast<std::byte*>(data);
  fork_resources->mappings.insert(this);
}

bool Mapping::remap(const FileDescriptor& file, uint64_t file_offset, uint64_t length,
                    bool is_private) const {
  const int flags = (is_private ? MAP_PRIVATE : MAP_SHARED) | MAP_NORESERVE | MAP_FIXED;
  std::byte* const start = find(file_offset, length);
  if (mmap(start, length, kReadWrite, flags, file.get(), static_cast<off_t>(file_offset)) == MAP_FAILED)
    return false;
  madvise(start, length, MADV_DONTDUMP);
  return true;
}

Mapping::~Mapping() {
  const std::lock_guard lock(fork_resources->mutex);
  if (fork_resources->mappings.erase(this)) munmap(data_, bytes_);
}

}  // namespace aiv::mock
