#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "hccl/types.h"

namespace aiv {

// Each kind becomes one Python exception type.
enum class ErrorKind : uint32_t { BadValue, BadType, Runtime, Mismatch, PeerLost, Timeout, Unsupported };

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, hccl::Result code, const std::string& message)
      : std::runtime_error(message), kind_(kind), code_(code) {}

  ErrorKind kind() const { return kind_; }
  hccl::Result code() const { return code_; }

 private:
  ErrorKind kind_;
  hccl::Result code_;
};

template <typename... Parts>
[[gnu::cold, gnu::noinline]] std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void throw_bad_value(const Parts&... parts) {
  throw Error(ErrorKind::BadValue, hccl::Result::Para, concat(parts...));
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void throw_bad_type(const Parts&... parts) {
  throw Error(ErrorKind::BadType, hccl::Result::Para, concat(parts...));
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void throw_unsupported(const Parts&... parts) {
  throw Error(ErrorKind::Unsupported, hccl::Result::NotSupport, concat(parts...));
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void throw_runtime(hccl::Result code, const Parts&... parts) {
  throw Error(ErrorKind::Runtime, code, concat(parts...));
}

}  // namespace aiv
