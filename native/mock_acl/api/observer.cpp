#include "mock_acl/api/observer.h"

#include <utility>

#include "acl/functions.h"
#include "mock_acl/base/handles.h"

namespace aiv::mock {

std::string format_json_string(std::string_view bytes) {
  std::string text = "\"";
  for (const unsigned char byte : bytes) {
    if (byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\') {
      text += static_cast<char>(byte);
    } else {
      constexpr char kDigits[] = "0123456789abcdef";
      text.append("\\u00").append({kDigits[byte / 16], kDigits[byte % 16]});
    }
  }
  return text + '"';
}

const char* get_declared_parameters(std::string_view function) {
#define MATCH(result, name, parameters) \
  if (function == #name) return #parameters;
  ACL_REQUIRED_FUNCTIONS(MATCH)
  ACL_OPTIONAL_FUNCTIONS(MATCH)
#undef MATCH
  return nullptr;
}

uint64_t Observer::start_recording() {
  const std::lock_guard lock(mutex_);
  active_ = true;
  return recordings_.try_emplace(next_handle_serial++).first->first;
}

uint64_t Observer::start_injection(Injection injection) {
  const std::lock_guard lock(mutex_);
  active_ = true;
  return injections_.emplace(next_handle_serial++, std::move(injection)).first->first;
}

void Observer::stop(uint64_t id) {
  const std::lock_guard lock(mutex_);
  recordings_.erase(id);
  injections_.erase(id);
  active_ = !recordings_.empty() || !injections_.empty();
}

const char* Observer::read(uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = recordings_.find(id);
  if (found == recordings_.end()) return "";
  Recording& recording = found->second;
  recording.last_read = std::exchange(recording.unread, {});
  return recording.last_read.c_str();
}

uint64_t Observer::injected_count(uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = injections_.find(id);
  return found == injections_.end() ? 0 : found->second.failed;
}

void Observer::inject(std::string_view function) {
  const std::lock_guard lock(mutex_);
  const AclFailure* applicable = nullptr;
  for (auto& [id, injection] : injections_) {
    if (injection.function != function) continue;
    if (injection.calls_to_pass > 0) {
      --injection.calls_to_pass;
    } else if (!applicable && injection.failed < injection.calls_to_fail) {
      ++injection.failed;
      applicable = &injection.failure;
    }
  }
  if (applicable) throw *applicable;
}

void Observer::record(const std::string& json) {
  const std::lock_guard lock(mutex_);
  for (auto& [id, recording] : recordings_) recording.unread.append(json).push_back('\n');
}

}  // namespace aiv::mock
