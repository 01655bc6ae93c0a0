#pragma once

#include <cstdint>

namespace aiv::reduction {

// Rounds to nearest and keeps subnormals for its lifetime. A thread may have been set otherwise, by
// torch.set_flush_denormal or a library built with -ffast-math, and its rank would then compute other bits
// than its peers.
class StandardFloatMode {
 public:
  StandardFloatMode() : saved_(read()) {
    if (saved_ & kNonDefaultBits) [[unlikely]]
      write(saved_ & ~kNonDefaultBits);
  }
  ~StandardFloatMode() {
    if (saved_ & kNonDefaultBits) [[unlikely]]
      write(saved_);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kNonDefaultBits = 0xE040;  // MXCSR: flush to zero, rounding, denormals are zero.
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kNonDefaultBits = 0x5C00000;  // FPCR: alternative fp16, flush to zero, rounding.
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "Only x86-64 and aarch64 hosts are supported."
#endif

  const uint64_t saved_;
};

}  // namespace aiv::reduction
