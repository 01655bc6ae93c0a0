#pragma once

namespace aiv {

// Requests exclusive ownership of a cache line that a peer has read, so that a later store does not stall.
inline void prefetch_for_writing(const void* address) {
#if defined(__x86_64__)
  // The builtin gives a read prefetch unless the build targets a particular processor.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace aiv
