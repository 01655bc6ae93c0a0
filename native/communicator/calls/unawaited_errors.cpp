#include "communicator/calls/unawaited_errors.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "support/per_process.h"

namespace aiv {
namespace {

struct Entry {
  Error error;
  bool is_printed = false;

  void print() {
    if (std::exchange(is_printed, true)) return;
    std::fprintf(stderr,
                 "pyhccl_aiv: an asynchronous call failed and was not awaited; its output is undefined: %s\n",
                 error.what());
  }
};

struct Registry {
  std::mutex mutex;
  std::map<uint64_t, Entry> entries;
};

// Not per process, so that a handle that a forked child inherits matches none of the child's errors.
std::atomic<uint64_t> last_id = 0;

// Runs after Python has finalised. glibc lets an exit handler call exit: the remaining handlers still run.
void fail_at_exit(int status, void*) {
  Registry& registry = per_process<Registry>();
  {
    const std::lock_guard lock(registry.mutex);
    if (registry.entries.empty()) return;
    for (auto& [id, entry] : registry.entries) entry.print();
  }
  if (status == EXIT_SUCCESS) std::exit(EXIT_FAILURE);
}

}  // namespace

uint64_t UnawaitedError::record(const Error& error) {
  [[maybe_unused]] static const int kRegistered = on_exit(fail_at_exit, nullptr);
  Registry& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  id_ = ++last_id;
  registry.entries.emplace(id_, Entry{error});
  return id_;
}

void UnawaitedError::print() const {
  Registry& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  if (const auto found = registry.entries.find(id_); found != registry.entries.end()) found->second.print();
}

void mark_error_raised(uint64_t id) {
  if (id == 0) return;
  Registry& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  registry.entries.erase(id);
}

std::vector<Error> take_unawaited_errors() {
  Registry& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  std::vector<Error> errors;
  for (const auto& [id, entry] : registry.entries) errors.push_back(entry.error);
  registry.entries.clear();
  return errors;
}

}  // namespace aiv
