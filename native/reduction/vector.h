// Vectors as wide as the instruction set of the including object allows, and the few operations on them that
// the compiler's vector extension lacks.
//
// Everything here has internal linkage and calls no library template. Otherwise the linker would keep one
// copy of each function for all instruction sets, and an AVX-512 one might run on a CPU without it.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace aiv::reduction {
namespace {

#if defined(__AVX512BW__)
constexpr size_t kVectorBytes = 64;
constexpr char kInstructionSet[] = "avx512";
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
constexpr char kInstructionSet[] = "avx2";
#else
constexpr size_t kVectorBytes = 16;
constexpr char kInstructionSet[] = "baseline";
#endif

template <typename Lane, size_t kBytes>
struct VectorOf {
  typedef Lane Type __attribute__((vector_size(kBytes)));
};

// A cast between vectors of one size keeps the bits.
template <typename Lane, size_t kBytes = kVectorBytes>
using Vector = typename VectorOf<Lane, kBytes>::Type;

using Floats = Vector<float>;
using Words = Vector<int32_t>;
using Halves = Vector<int16_t, kVectorBytes / 2>;  // As many fp16 values as there are Floats.

template <typename V>
V load(const std::byte* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
void store(std::byte* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// These two access only the first `bytes`, which are fewer than a vector's. Other lanes load as zero.
template <typename V>
V load_part(const std::byte* from, size_t bytes) {
#ifdef __AVX512BW__
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8(mask, from));
#else
  V value{};
  __builtin_memcpy(&value, from, bytes);
  return value;
#endif
}

template <typename V>
void store_part(std::byte* to, V value, size_t bytes) {
#ifdef __AVX512BW__
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) _mm512_mask_storeu_epi8(to, mask, __m512i(value));
  if constexpr (sizeof(V) == 32) _mm256_mask_storeu_epi8(to, mask, __m256i(value));
#else
  __builtin_memcpy(to, &value, bytes);
#endif
}

// `widen` is exact and `narrow` rounds to nearest even. A NaN stays a NaN.
#if defined(__AVX512BW__)
// The forms without a mask trip GCC 12's warning about uninitialised values.
inline Floats widen(Halves value) { return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(value)); }
inline Halves narrow(Floats value) { return Halves(_mm512_maskz_cvtps_ph(0xFFFF, value, 0)); }
#elif defined(__AVX2__)
inline Floats widen(Halves value) { return _mm256_cvtph_ps(__m128i(value)); }
inline Halves narrow(Floats value) { return Halves(_mm256_cvtps_ph(value, 0)); }
#elif defined(__aarch64__)
inline Floats widen(Halves value) { return Floats(vcvt_f32_f16(float16x4_t(value))); }
inline Halves narrow(Floats value) { return Halves(vcvt_f16_f32(float32x4_t(value))); }
#else
constexpr int32_t kRebias = (127 - 15) << 23;

// A float of 0.5 plus an fp16 subnormal has that subnormal's bits as its mantissa.
constexpr int32_t kOneHalf = 126 << 23;

inline Floats widen(Halves value) {
  const Words bits = __builtin_convertvector(value, Words);
  const Words magnitude = bits & 0x7FFF;
  const Words subnormal = Words(Floats(magnitude | kOneHalf) - 0.5f);
  const Words normal = (magnitude << 13) + kRebias + ((magnitude > 0x7BFF) & kRebias);
  return Floats((magnitude < 0x400 ? subnormal : normal) | (bits & INT32_MIN));
}

inline Halves narrow(Floats value) {
  const Words magnitude = Words(value) & INT32_MAX;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - kOneHalf;
  const Words normal = (magnitude - kRebias + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  const Words finite = Floats(magnitude) < 0x1p-14f ? subnormal : normal;
  const Words rounded = Floats(magnitude) < 0x1p16f ? finite : 0x7C00 | ((value != value) & 0x200);
  return __builtin_convertvector(rounded | ((Words(value) >> 16) & ~0x7FFF), Halves);
}
#endif

template <typename V>
bool has_nonzero_lane(V value) {
#if defined(__AVX512BW__)
  if constexpr (sizeof(V) == 64) return _mm512_test_epi64_mask(__m512i(value), __m512i(value)) != 0;
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32) return !_mm256_testz_si256(__m256i(value), __m256i(value));
#endif
  const auto words = Vector<uint64_t, sizeof(V)>(value);
  uint64_t merged = 0;
  for (size_t word = 0; word < sizeof(V) / sizeof merged; ++word) merged |= words[word];
  return merged != 0;
}

}  // namespace
}  // namespace aiv::reduction
