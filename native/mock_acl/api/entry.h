// The wrapper of every exported function: it injects failures, translates exceptions and records the call.
#pragma once

#include <cstring>
#include <tuple>
#include <type_traits>

#include "acl/functions.h"
#include "mock_acl/api/observer.h"

namespace aiv::mock {

// Stores the message of the current exception, and returns its error code.
[[gnu::cold]] aclError translate_exception(const char* function) noexcept;

[[gnu::cold]] void record_call(Observer& observer, const char* function, aclError result,
                               const std::vector<std::string>& arguments);

// Formats an argument as JSON. A pointer is dereferenced only after success, which proves that it is valid.
template <typename T>
std::string format_argument(T value, bool succeeded) {
  using Pointee = std::remove_pointer_t<T>;
  if constexpr (std::is_enum_v<T>) {
    return std::to_string(static_cast<uint32_t>(value));
  } else if constexpr (std::is_integral_v<T>) {
    return std::to_string(value);
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    return succeeded ? format_json_string(value) : "null";
  } else if constexpr (std::ranges::range<T>) {
    return succeeded ? format_json_array(value, [](auto item) { return format_argument(item, true); })
                     : "null";
  } else if constexpr (std::is_same_v<T, aclrtServerPid>) {
    return concat(R"({"sdid":)", value.sdid, R"(,"pid":)",
                  format_argument(std::span(value.pid, value.num), true), "}");
  } else if constexpr (std::is_same_v<T, const char*>) {
    return value ? format_json_string({value, strnlen(value, 4096)}) : "null";
  } else if constexpr (std::is_same_v<T, char*>) {
    return succeeded ? format_argument<const char*>(value, true) : "null";
  } else if constexpr (std::is_scalar_v<Pointee>) {
    return succeeded && value ? format_argument(*value, false) : "null";
  } else {
    return std::to_string(reinterpret_cast<uintptr_t>(value));
  }
}

// Wraps an array argument for recording. It is read only if the call succeeds.
template <typename T>
std::span<const T> as_recorded_array(const T* items, size_t count) {
  return {items, items ? std::min<size_t>(count, UINT32_MAX) : 0};
}

// `body` returns nothing, or a code that needs no message.
template <typename Body>
[[gnu::always_inline]] inline aclError catch_errors(const char* function, Body&& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return ACL_SUCCESS;
    } else {
      return body();
    }
  } catch (...) {
    return translate_exception(function);
  }
}

template <typename Body, typename... Arguments>
[[gnu::cold, gnu::noinline]] aclError call_with_observer(Observer& observer, const char* function, Body body,
                                                         Arguments... arguments) noexcept {
  const aclError result = catch_errors(function, [&] {
    observer.inject(function);
    return body();
  });
  catch_errors(function, [&] {
    record_call(observer, function, result, {format_argument(arguments, result == ACL_SUCCESS)...});
  });
  return result;
}

// `arguments` are the exported function's arguments, in order, for recording.
template <typename Body, typename... Arguments>
[[gnu::always_inline]] inline aclError handle_call(const char* function, std::tuple<Arguments...> arguments,
                                                   Body body) noexcept {
  if (Observer* observer = Observer::active()) [[unlikely]] {
    return std::apply([=](auto... each) { return call_with_observer(*observer, function, body, each...); },
                      arguments);
  }
  return catch_errors(function, body);
}

inline uint64_t get_address(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

}  // namespace aiv::mock
