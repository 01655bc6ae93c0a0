#include "mock_acl/base/system.h"

#include <strings.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <random>
#include <system_error>
#include <thread>

#include "mock_acl/base/errors.h"
#include "support/units.h"

namespace aiv::mock {
namespace {

// MADV_POPULATE_READ and MADV_POPULATE_WRITE, which headers older than Linux 5.14 lack.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;

// The lowest limit from `group` up to the root, since each applies.
uint64_t read_lowest_limit(const std::string& root, std::string group, const char* file) {
  uint64_t lowest = UINT64_MAX;
  for (;; group.erase(group.rfind('/'))) {
    if (uint64_t limit; std::ifstream(root + group + file) >> limit) lowest = std::min(lowest, limit);
    if (group.find('/') == std::string::npos) return lowest;
  }
}

}  // namespace

uint64_t system_page_bytes() { return getpagesize(); }

uint64_t read_memory_limit_bytes() {
  uint64_t limit = sysconf(_SC_PHYS_PAGES) * system_page_bytes();
  std::ifstream groups("/proc/self/cgroup");
  std::string id, controllers, group;
  while (getline(groups, id, ':') && getline(groups, controllers, ':') && getline(groups, group)) {
    if (controllers.empty()) {
      limit = std::min(limit, read_lowest_limit("/sys/fs/cgroup", group, "/memory.max"));
    } else if (controllers == "memory") {
      limit = std::min(limit, read_lowest_limit("/sys/fs/cgroup/memory", group, "/memory.limit_in_bytes"));
    }
  }
  return limit;
}

uint64_t get_address_space_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_AS, &limit);
  return limit.rlim_cur == RLIM_INFINITY ? UINT64_MAX : limit.rlim_cur;
}

std::string describe_mapping_limit() {
  const uint64_t limit = get_address_space_limit();
  return limit == UINT64_MAX ? "; check vm.max_map_count"
                             : concat("; ulimit -v limits this process to ", limit / MiB, " MiB");
}

bool is_accessible(uint64_t address, uint64_t bytes, bool writable) {
  if (bytes == 0) return true;
  if (address > INT64_MAX || bytes > INT64_MAX - address) return false;
  // Populating a sparse mapping of this size would exhaust physical memory.
  if (bytes > GiB && bytes > read_memory_limit_bytes()) return false;
  const uint64_t first_page = round_down(address, system_page_bytes());
  void* const start = reinterpret_cast<void*>(first_page);
  const uint64_t length = address + bytes - first_page;
  // msync finds gaps without touching anything; populating then finds missing permissions and truncated
  // files.
  if (msync(start, length, MS_ASYNC) != 0) return false;
  const int advice = writable ? kPopulateWrite : kPopulateRead;
  if (madvise(start, length, advice) == 0) return true;
  const bool kernel_knows_advice = madvise(start, 0, advice) == 0;
  return !kernel_knows_advice;
}

void require_readable(const void* array, uint64_t count, uint64_t element_bytes, const char* name) {
  if (count > UINT64_MAX / element_bytes ||
      !is_accessible(reinterpret_cast<uint64_t>(array), count * element_bytes, false)) {
    throw_acl_error(kBadValue, name, " is not readable for its stated length of ", count);
  }
}

uint64_t read_process_start_time(int32_t pid) {
  constexpr int kFieldsBetweenNameAndStart = 19;
  std::string status;
  getline(std::ifstream(concat("/proc/", pid, "/stat")), status, '\0');
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < kFieldsBetweenNameAndStart; ++field) fields >> skipped;
  uint64_t ticks = 0;
  fields >> ticks;
  return ticks;
}

bool start_background_thread(std::function<void()> run) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);  // The thread inherits this mask.
  bool started = true;
  try {
    std::thread(std::move(run)).detach();
  } catch (const std::exception&) {
    started = false;
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return started;
}

uint64_t generate_random_word() {
  if (uint64_t word; getentropy(&word, sizeof word) == 0) return word;
  std::random_device source;
  return uint64_t{source()} << 32 | source();
}

bool is_enabled(const char* variable) {
  const char* value = getenv(variable);
  const auto matches = [&](const char* word) { return strcasecmp(value, word) == 0; };
  return value && std::ranges::none_of(std::initializer_list{"", "0", "false", "no", "off"}, matches);
}

std::string format_system_error(int error_number) { return std::generic_category().message(error_number); }

}  // namespace aiv::mock
