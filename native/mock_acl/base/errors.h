// The mock's exception type, and the messages that aclGetRecentErrMsg returns.
#pragma once

#include <string>
#include <string_view>

#include "acl/types.h"
#include "support/error.h"

namespace aiv::mock {

// The usual codes for a bad argument: from the runtime layer, and from the driver below it.
inline constexpr aclError kBadValue = ACL_ERROR_RT_PARAM_INVALID;
inline constexpr aclError kDriverRejection = ACL_ERROR_RT_DRV_INTERNAL_ERROR;

// Thrown anywhere inside the mock; the entry point returns the code and keeps the reason.
struct AclFailure {
  aclError code = ACL_SUCCESS;
  std::string reason;
};

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void throw_acl_error(aclError code, Parts... parts) {
  throw AclFailure{code, concat(parts...)};
}

inline void require(const void* pointer, const char* name, aclError code = ACL_ERROR_INVALID_PARAM) {
  if (!pointer) [[unlikely]]
    throw_acl_error(code, name, " is null");
}

// Converts an address so that concat() prints it in hexadecimal.
inline const void* as_pointer(uint64_t address) { return reinterpret_cast<const void*>(address); }

// Stores an error message for this thread. Only the newest few are kept.
void add_message(std::string_view function, std::string_view reason) noexcept;

// This thread's messages, newest first, or null. Clears them; the text is valid until the next call.
const char* take_messages() noexcept;

}  // namespace aiv::mock
