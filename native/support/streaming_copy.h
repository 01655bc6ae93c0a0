#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace aiv {

// A memcpy with non-temporal stores, for one chunk of a copy that exceeds the caches. As with memcpy, its
// stores are ordered before any later release.
inline void streaming_copy(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = 0;
#if defined(__x86_64__)  // Arm's cores detect streaming stores in hardware.
  constexpr size_t kLineBytes = 64, kReadAhead = 1024;
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kLineBytes);
  std::memcpy(to, from, done);
  for (; bytes - done >= kLineBytes; done += kLineBytes) {
    __builtin_prefetch(from + std::min(done + kReadAhead, bytes));
    for (size_t at = done; at < done + kLineBytes; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace aiv
