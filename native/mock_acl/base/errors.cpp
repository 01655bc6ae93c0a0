#include "mock_acl/base/errors.h"

#include <pthread.h>

#include <deque>

namespace aiv::mock {
namespace {

constexpr size_t kMaxMessages = 8;

struct Messages {
  std::deque<std::string> pending;
  std::string taken;
};

// Not a thread_local, which the main thread destroys before the exit handlers that may still call us.
pthread_key_t messages_key;

[[gnu::constructor]] void create_messages_key() {
  pthread_key_create(&messages_key, [](void* messages) { delete static_cast<Messages*>(messages); });
  pthread_atfork(nullptr, nullptr, [] { take_messages(); });  // A child starts with none.
}

Messages* get_thread_messages() { return static_cast<Messages*>(pthread_getspecific(messages_key)); }

}  // namespace

void add_message(std::string_view function, std::string_view reason) noexcept try {
  if (!get_thread_messages()) pthread_setspecific(messages_key, new Messages);
  Messages* messages = get_thread_messages();
  if (!messages) return;
  messages->pending.push_front(concat(function, ": ", reason));
  if (messages->pending.size() > kMaxMessages) messages->pending.pop_back();
} catch (const std::bad_alloc&) {
  // The caller still gets the code.
}

const char* take_messages() noexcept try {
  Messages* messages = get_thread_messages();
  if (!messages || messages->pending.empty()) return nullptr;
  messages->taken.clear();
  for (const std::string& message : messages->pending) messages->taken.append(message).push_back('\n');
  messages->taken.pop_back();
  messages->pending.clear();
  return messages->taken.c_str();
} catch (const std::bad_alloc&) {
  return nullptr;
}

}  // namespace aiv::mock
