// As in reduction/vector.h, everything has internal linkage and calls no library template.
#include "moe/row_kernels.h"

#include "reduction/vector.h"

namespace aiv::moe {
namespace {

using reduction::Floats;
using reduction::Halves;
using reduction::load;
using reduction::store;
using reduction::Vector;

using Bits = Vector<uint32_t>;

// An element format loads and stores single elements, and pairs of vectors. `get_element_index` gives the
// index, within a pair, of the element in one lane of one of its vectors.
template <typename Type>
struct NativeFormat {
  using Real = Type;
  static constexpr int64_t kBytes = sizeof(Real), kLanes = sizeof(Vector<Real>) / sizeof(Real);

  static Real load_element(const std::byte* source) { return load<Real>(source); }
  static void store_element(std::byte* out, Real value) { store(out, value); }
  static void load_pair(const std::byte* source, Vector<Real>* pair) {
    for (int half = 0; half < 2; ++half) pair[half] = load<Vector<Real>>(source + half * sizeof *pair);
  }
  static void store_pair(std::byte* out, const Vector<Real>* pair) {
    for (int half = 0; half < 2; ++half) store(out + half * sizeof *pair, pair[half]);
  }
  static int64_t get_element_index(int64_t half, int64_t lane) { return half * kLanes + lane; }
};

using Float32Format = NativeFormat<float>;
using Float64Format = NativeFormat<double>;

struct Float16Format : Float32Format {
  static constexpr int64_t kBytes = 2;

  static void load_pair(const std::byte* source, Floats* pair) {
    for (int half = 0; half < 2; ++half)
      pair[half] = reduction::widen(load<Halves>(source + half * sizeof(Halves)));
  }
  static void store_pair(std::byte* out, const Floats* pair) {
    for (int half = 0; half < 2; ++half) store(out + half * sizeof(Halves), reduction::narrow(pair[half]));
  }
};

// A pair holds the even and the odd elements, which needs no shuffle.
struct BFloat16Format : Float32Format {
  static constexpr int64_t kBytes = 2;
  static constexpr uint32_t kHighHalf = 0xFFFF0000, kQuietBit = 1 << 22;

  // Rounds into the high half. It preserves a NaN only if the low half is zero.
  static auto round_bits(auto bits) { return bits + 0x7FFF + ((bits >> 16) & 1); }

  static float load_element(const std::byte* source) {
    return __builtin_bit_cast(float, uint32_t{load<uint16_t>(source)} << 16);
  }
  static void store_element(std::byte* out, float value) {
    const auto bits = __builtin_bit_cast(uint32_t, value);
    store(out, static_cast<uint16_t>((value != value ? bits | kQuietBit : round_bits(bits)) >> 16));
  }
  static void load_pair(const std::byte* source, Floats* pair) {
    const Bits bits = load<Bits>(source);
    pair[0] = Floats(bits << 16);
    pair[1] = Floats(bits & kHighHalf);
  }
  static void store_pair(std::byte* out, const Floats* pair) {
    store(out, (round_bits(Bits(pair[0])) >> 16) | (round_bits(Bits(pair[1])) & kHighHalf));
  }
  static int64_t get_element_index(int64_t half, int64_t lane) { return 2 * lane + half; }
};

// `kElements` consecutive elements in vector registers.
template <typename Format, int64_t kElements>
struct Block {
  static constexpr int64_t kVectors = kElements / Format::kLanes, kBytes = kElements * Format::kBytes;
  static constexpr int64_t kBytesPerVector = kBytes / kVectors;

  Vector<typename Format::Real> vectors[kVectors];

  // If `bytes` is less than `kBytes`, the other elements are zero.
  [[gnu::always_inline]] static Block load_from(const std::byte* source, int64_t bytes) {
    std::byte padded[kBytes];
    if (bytes < kBytes) {
      __builtin_memset(padded, 0, kBytes);
      source = static_cast<std::byte*>(__builtin_memcpy(padded, source, bytes));
    }
    Block block;
    for (int64_t i = 0; i < kVectors; i += 2)
      Format::load_pair(source + i * kBytesPerVector, block.vectors + i);
    return block;
  }

  [[gnu::always_inline]] void store_to(std::byte* out, int64_t bytes) const {
    std::byte padded[kBytes];
    std::byte* const target = bytes < kBytes ? padded : out;
    for (int64_t i = 0; i < kVectors; i += 2) Format::store_pair(target + i * kBytesPerVector, vectors + i);
    if (bytes < kBytes) __builtin_memcpy(out, padded, bytes);
  }
};

// Calls `visit(offset, bytes)` for each block. After inlining, `bytes` is a constant for all but the last.
template <int64_t kBlockBytes>
[[gnu::always_inline]] inline void for_each_block(int64_t total_bytes, auto visit) {
  int64_t offset = 0;
  for (; offset + kBlockBytes <= total_bytes; offset += kBlockBytes) visit(offset, kBlockBytes);
  if (offset < total_bytes) visit(offset, (total_bytes - offset) % kBlockBytes);
}

// The address may be past the end of the array, so it is computed as an integer.
void prefetch_ahead(const std::byte* address) {
  constexpr uintptr_t kDistanceBytes = 768;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + kDistanceBytes));
}

template <typename Format, bool kIsWeighted>
[[gnu::flatten]] void sum_terms(const WeightedRow* rows, int64_t row_count, int64_t width, std::byte* out) {
  using Sums = Block<Format, 8 * Format::kLanes>;
  const auto load_term = [](const WeightedRow& row, int64_t offset, int64_t bytes) {
    // The hardware prefetcher is slow to start on each of several short streams.
    for (int64_t line = 0; line < Sums::kBytes; line += 64) prefetch_ahead(row.data + offset + line);
    Sums term = Sums::load_from(row.data + offset, bytes);
    typename Format::Real weight = row.weight;
    if constexpr (Format::kBytes == sizeof(double)) weight = row.double_weight;
    if constexpr (kIsWeighted) {
      for (auto& vector : term.vectors) vector *= weight;
    }
    return term;
  };
  for_each_block<Sums::kBytes>(width * Format::kBytes, [&](int64_t offset, int64_t bytes) {
    Sums sums = load_term(rows[0], offset, bytes);
    for (int64_t row = 1; row < row_count; ++row) {
      const Sums term = load_term(rows[row], offset, bytes);
      for (int64_t i = 0; i < Sums::kVectors; ++i) sums.vectors[i] += term.vectors[i];
    }
    sums.store_to(out + offset, bytes);
  });
}

template <typename Format>
void sum_rows(const WeightedRow* rows, int64_t row_count, int64_t width, std::byte* out) {
  bool is_weighted = false;
  for (int64_t row = 0; row < row_count; ++row) is_weighted |= rows[row].double_weight != 1;
  (is_weighted ? sum_terms<Format, true> : sum_terms<Format, false>)(rows, row_count, width, out);
}

// Element i goes into partial sum i % 32 at any vector width.
template <typename Format>
[[gnu::flatten]] double dot_rows(const std::byte* left, const std::byte* right, int64_t width) {
  constexpr int64_t kPartialSums = 32;
  using Sums = Block<Format, kPartialSums>;
  Sums sums{};
  for_each_block<Sums::kBytes>(width * Format::kBytes, [&](int64_t offset, int64_t bytes) {
    prefetch_ahead(right + offset);
    const Sums a = Sums::load_from(left + offset, bytes), b = Sums::load_from(right + offset, bytes);
    for (int64_t i = 0; i < Sums::kVectors; ++i) sums.vectors[i] += a.vectors[i] * b.vectors[i];
  });
  typename Format::Real ordered[kPartialSums];
  for (int64_t i = 0; i < Sums::kVectors; ++i) {
    for (int64_t lane = 0; lane < Format::kLanes; ++lane)
      ordered[(i - i % 2) * Format::kLanes + Format::get_element_index(i % 2, lane)] = sums.vectors[i][lane];
  }
  for (int64_t count = kPartialSums / 2; count > 0; count /= 2) {
    for (int64_t i = 0; i < count; ++i) ordered[i] += ordered[count + i];
  }
  return ordered[0];
}

// float16 has only vector conversions, so it goes through a block of floats.
template <typename Source, typename Target>
[[gnu::flatten]] void convert_elements(const std::byte* source, int64_t count, std::byte* out) {
  using HalfBlock = Block<Float16Format, 2 * Float16Format::kLanes>;
  constexpr bool kFromHalf = __is_same(Source, Float16Format), kToHalf = __is_same(Target, Float16Format);
  if constexpr (kFromHalf || kToHalf) {
    for_each_block<HalfBlock::kBytes>(2 * count, [&](int64_t offset, int64_t bytes) {
      HalfBlock block{};
      auto* const floats = reinterpret_cast<std::byte*>(block.vectors);
      if constexpr (kFromHalf) {
        block = HalfBlock::load_from(source + offset, bytes);
      } else {
        convert_elements<Source, Float32Format>(source + offset / 2 * Source::kBytes, bytes / 2, floats);
      }
      if constexpr (kToHalf) {
        block.store_to(out + offset, bytes);
      } else {
        convert_elements<Float32Format, Target>(floats, bytes / 2, out + offset / 2 * Target::kBytes);
      }
    });
  } else {
    for (int64_t i = 0; i < count; ++i)
      Target::store_element(out + i * Target::kBytes, Source::load_element(source + i * Source::kBytes));
  }
}

void stream_row(std::byte* out, const std::byte* source, int64_t bytes) {
  int64_t done = 0;
#ifdef __AVX2__
  constexpr int64_t kLineBytes = 64;
  if (bytes >= kLineBytes) done = -reinterpret_cast<uintptr_t>(out) % kLineBytes;
  if (done != 0) __builtin_memcpy(out, source, done);
  for (; bytes - done >= kLineBytes; done += kLineBytes) {
    prefetch_ahead(source + done);
    for (int64_t offset = done; offset < done + kLineBytes; offset += sizeof(__m256i))
      _mm256_stream_si256(reinterpret_cast<__m256i*>(out + offset),
                          _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + offset)));
  }
#endif
  if (done != bytes) __builtin_memcpy(out + done, source + done, bytes - done);
}

void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Both propagate a NaN in `value`.
template <typename Real>
Real clamp_max(Real value, Real limit) {
  return value > limit ? limit : value;
}

template <typename Real>
Real clamp_min(Real value, Real limit) {
  return value < limit ? limit : value;
}

double compute_exp(double x) { return __builtin_exp(x); }

// 2^n * e^r with |r| <= ln(2) / 2, in a form that vectorizes. The caller adds 1 to the result, so values
// below e^-87 are not needed.
float compute_exp(float x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves n's biased exponent in the lowest bits.
  constexpr float kLn2High = 0x1.63p-1f, kLn2Low = -2.12194440e-4f;  // n * kLn2High is exact.
  constexpr float kLog2E = 0x1.715476p0f;
  x = clamp_max(clamp_min(x, -87.0f), 89.0f);
  const float shifted = x * kLog2E + kRounder, n = shifted - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low, square = r * r;
  const float tail = 1 / 24.0f + r * (1 / 120.0f) + square * (1 / 720.0f + r * (1 / 5040.0f));
  const float series = 1 + (r + square * (0.5f + r * (1 / 6.0f) + square * tail));
  return series * __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, shifted) << 23);
}

// A separate loop is short enough for the CPU to overlap the dependency chains of several iterations.
template <typename Real>
void compute_sigmoids(const Real* gates, Real limit, int64_t width, Real* sigmoids) {
  for (int64_t i = 0; i < width; ++i) sigmoids[i] = 1 / (1 + compute_exp(-clamp_max(gates[i], limit)));
}

template <typename Real>
void compute_swiglu(const Real* u, Real limit, int64_t width, Real* a) {
  compute_sigmoids(u, limit, width, a);
  for (int64_t i = 0; i < width; ++i)
    a[i] = a[i] * clamp_max(u[i], limit) * clamp_min(clamp_max(u[width + i], limit), -limit);
}

template <typename Real>
void compute_swiglu_gradient(const Real* __restrict da, const Real* __restrict u, Real limit, int64_t width,
                             Real* du) {
  compute_sigmoids(u, limit, width, du);
  for (int64_t i = 0; i < width; ++i) {
    const Real raw_gate = u[i], raw_up = u[width + i], sigmoid = du[i], scaled = da[i] * sigmoid;
    const Real gate = clamp_max(raw_gate, limit), up = clamp_min(clamp_max(raw_up, limit), -limit);
    du[i] = raw_gate > limit ? 0 : scaled * up * (1 + gate * (1 - sigmoid));
    du[width + i] = (raw_up > limit) | (raw_up < -limit) ? 0 : scaled * gate;
  }
}

template <typename Format>
constexpr RowKernels::OfType kKernelsOfType = {
    sum_rows<Format>,
    dot_rows<Format>,
    {convert_elements<Format, Float32Format>, convert_elements<Format, Float64Format>,
     convert_elements<Format, Float16Format>, convert_elements<Format, BFloat16Format>},
};

}  // namespace

constinit const RowKernels AIV_ROW_KERNELS = {
    reduction::kInstructionSet,
    {kKernelsOfType<Float32Format>, kKernelsOfType<Float64Format>, kKernelsOfType<Float16Format>,
     kKernelsOfType<BFloat16Format>},
    stream_row,
    finish_streaming,
    {compute_swiglu<float>, compute_swiglu_gradient<float>},
    {compute_swiglu<double>, compute_swiglu_gradient<double>},
};

}  // namespace aiv::moe
