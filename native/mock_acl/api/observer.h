// Recording of calls and injection of failures, for tests.
#pragma once

#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "mock_acl/base/errors.h"
#include "mock_acl/base/process.h"

namespace aiv::mock {

// Encodes each byte as the code point of the same value, so arbitrary bytes round-trip.
std::string format_json_string(std::string_view bytes);

template <typename Items, typename Format>
std::string format_json_array(const Items& items, Format format) {
  std::string text;
  for (const auto& item : items) text.append(text.empty() ? "" : ",").append(format(item));
  return '[' + text + ']';
}

// The parameter list of an ACL function as it is declared; null if the mock has no such function.
const char* get_declared_parameters(std::string_view function);

class Observer {
 public:
  struct Injection {
    std::string function;
    AclFailure failure;
    uint64_t calls_to_pass;
    uint64_t calls_to_fail;
    uint64_t failed = 0;
  };

  // Null while nothing is recorded or injected. This check is then the only cost to a call.
  static Observer* active() {
    Observer* observer = get_if_created<Observer>();
    return observer && observer->active_.load(std::memory_order_relaxed) ? observer : nullptr;
  }

  uint64_t start_recording();
  uint64_t start_injection(Injection injection);
  void stop(uint64_t id);

  // The JSON lines recorded since the last read; valid until the next read or stop of this recording.
  const char* read(uint64_t id);
  uint64_t injected_count(uint64_t id);

  // Throws the injected failure that applies to this call, if any.
  void inject(std::string_view function);
  void record(const std::string& json);

 private:
  struct Recording {
    std::string unread, last_read;
  };

  std::atomic<bool> active_{false};
  std::mutex mutex_;
  std::map<uint64_t, Recording> recordings_;
  std::map<uint64_t, Injection> injections_;
};

}  // namespace aiv::mock
