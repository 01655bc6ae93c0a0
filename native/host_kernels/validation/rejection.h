#pragma once

#include <ostream>

#include "support/error.h"

namespace aiv::kernels {

// Fails the validation. The parts are passed by value, so that a check which passes keeps them in registers.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(Parts... parts) {
  throw_bad_value(parts...);
}

// Prints as an address.
struct Hex {
  uint64_t value;

  friend std::ostream& operator<<(std::ostream& out, Hex hex) {
    return out << "0x" << std::hex << hex.value << std::dec;
  }
};

}  // namespace aiv::kernels
