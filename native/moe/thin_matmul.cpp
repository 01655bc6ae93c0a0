#include "moe/thin_matmul.h"

#include <algorithm>

#include "support/error.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace aiv::moe {
namespace {

void validate_weights(const FloatRows& weights) {
  if (!supports_thin_matmul()) throw_unsupported("the thin matmul needs a CPU with AVX2 and FMA");
  if (weights.row_count % kThinMatmulAlignment != 0 || weights.width % kThinMatmulAlignment != 0)
    throw_bad_value("both dimensions of the weights must be multiples of ", kThinMatmulAlignment);
}

#ifdef __x86_64__
constexpr int64_t kLanes = 8, kTileRows = 6, kTileWidth = 2 * kLanes, kDotTileRows = 3, kDotTileWidth = 4;

// A padded copy in float32. Rows whose stride is a power of two would compete for the same cache sets.
struct FloatMatrix {
  int64_t row_count, width, stride;
  std::vector<float> values;

  FloatMatrix(int64_t rows, int64_t columns)
      : row_count(rows), width(columns), stride(columns + kTileWidth), values(rows * stride) {}
  explicit FloatMatrix(const FloatRows& source) : FloatMatrix(source.row_count, source.width) {
    for (int64_t row = 0; row < row_count; ++row) source.read(row, std::span(get_row(row), width));
  }

  float* get_row(int64_t index) { return values.data() + index * stride; }
  void write(const FloatRows& out, int64_t first_row, int64_t count) {
    for (int64_t row = 0; row < count; ++row) out.write(first_row + row, std::span(get_row(row), width));
  }
};

[[gnu::target("avx2,fma")]] inline __m256 load_lanes(const float* row, int64_t column) {
  return _mm256_loadu_ps(row + column);
}

[[gnu::target("avx2,fma")]] inline __m256 load_lanes(const std::byte* bfloat16_row, int64_t column) {
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bfloat16_row + 2 * column));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

// Calls `visit(first, count)` for tiles of at most kMaxRows, with `count` as a compile-time constant.
template <int64_t kMaxRows>
void for_each_tile(int64_t first, int64_t end, auto visit) {
  for (; first + kMaxRows <= end; first += kMaxRows)
    visit(first, std::integral_constant<int64_t, kMaxRows>{});
  if constexpr (kMaxRows > 1) for_each_tile<kMaxRows - 1>(first, end, visit);
}

// Element (row, k) of the left operand of a tile.
struct StridedMatrix {
  const float* data;
  int64_t row_stride, k_stride;
};

// Adds a @ b to kRows rows of `c`, or overwrites them. `next` is memory of `depth` rows of `b` to prefetch.
template <int64_t kRows, typename Element>
[[gnu::target("avx2,fma")]] void multiply_tile(StridedMatrix a, const Element* b, int64_t b_stride,
                                               int64_t depth, float* c, int64_t c_stride, int64_t width,
                                               bool accumulates, const std::byte* next) {
  for (int64_t column = 0; column < width; column += kTileWidth) {
    for (int64_t line = 0; next && line < depth / 2; ++line, next += 64) __builtin_prefetch(next, 0, 2);
    __m256 sums[kRows][2];
#pragma GCC unroll 12
    for (int64_t i = 0; i < 2 * kRows; ++i) {
      sums[i / 2][i % 2] =
          accumulates ? load_lanes(c + i / 2 * c_stride, column + i % 2 * kLanes) : _mm256_setzero_ps();
    }
    for (int64_t k = 0; k < depth; ++k) {
      const __m256 low = load_lanes(b + k * b_stride, column),
                   high = load_lanes(b + k * b_stride, column + kLanes);
#pragma GCC unroll 6
      for (int64_t row = 0; row < kRows; ++row) {
        const __m256 factor = _mm256_set1_ps(a.data[row * a.row_stride + k * a.k_stride]);
        sums[row][0] = _mm256_fmadd_ps(factor, low, sums[row][0]);
        sums[row][1] = _mm256_fmadd_ps(factor, high, sums[row][1]);
      }
    }
#pragma GCC unroll 12
    for (int64_t i = 0; i < 2 * kRows; ++i)
      _mm256_storeu_ps(c + i / 2 * c_stride + column + i % 2 * kLanes, sums[i / 2][i % 2]);
  }
}

// The dot products of kRows rows of `a` with kDotTileWidth rows of `weights`, from `first_weight` on.
template <int64_t kRows>
[[gnu::target("avx2,fma")]] void multiply_dot_tile(const float* a, int64_t a_stride, const FloatRows& weights,
                                                   int64_t first_weight, float* c, int64_t c_stride) {
  const std::byte* const b = weights.get_row(first_weight);
  const int64_t b_stride = weights.row_bytes;
  const std::byte* const next =
      first_weight + kDotTileWidth < weights.row_count ? b + kDotTileWidth * b_stride : b;
  __m256 sums[kRows][kDotTileWidth] = {};
  for (int64_t k = 0; k < weights.width; k += kLanes) {
    __builtin_prefetch(next + k * 2 * kDotTileWidth, 0, 2);
#pragma GCC unroll 4
    for (int64_t column = 0; column < kDotTileWidth; ++column) {
      const __m256 weight = load_lanes(b + column * b_stride, k);
#pragma GCC unroll 3
      for (int64_t row = 0; row < kRows; ++row)
        sums[row][column] = _mm256_fmadd_ps(load_lanes(a + row * a_stride, k), weight, sums[row][column]);
    }
  }
#pragma GCC unroll 3
  for (int64_t row = 0; row < kRows; ++row) {
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[row][0], sums[row][1]),
                                         _mm256_hadd_ps(sums[row][2], sums[row][3]));
    _mm_storeu_ps(c + row * c_stride + first_weight,
                  _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1)));
  }
}
#endif

}  // namespace

bool supports_thin_matmul() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

void multiply_by_weights(const FloatRows& rows, const FloatRows& weights, bool is_transposed,
                         const FloatRows& out) {
  validate_weights(weights);
  if (weights.type != kBFloat16) throw_bad_type("the weights must be bfloat16");
  rows.validate_shape("rows", out.row_count, is_transposed ? weights.width : weights.row_count);
  out.validate_shape("out", rows.row_count, is_transposed ? weights.row_count : weights.width);
#ifdef __x86_64__
  FloatMatrix a(rows), c(out.row_count, out.width);
  // Each block of weight rows is read from memory once, and used for all rows while it is in cache.
  const int64_t block_rows = is_transposed ? kDotTileWidth : kThinMatmulAlignment;
  for (int64_t block = 0; block < weights.row_count; block += block_rows) {
    if (is_transposed) {
      for_each_tile<kDotTileRows>(0, a.row_count, [&](int64_t row, auto count) {
        multiply_dot_tile<count()>(a.get_row(row), a.stride, weights, block, c.get_row(row), c.stride);
      });
    } else {
      const std::byte* next =
          block + block_rows < weights.row_count ? weights.get_row(block + block_rows) : nullptr;
      for_each_tile<kTileRows>(0, a.row_count, [&](int64_t row, auto count) {
        multiply_tile<count()>({a.get_row(row) + block, a.stride, 1}, weights.get_row(block),
                               weights.row_bytes, block_rows, c.get_row(row), c.stride, c.width, true,
                               row == 0 ? next : nullptr);
      });
    }
  }
  c.write(out, 0, c.row_count);
#endif
}

void compute_weight_gradient(const FloatRows& left, const FloatRows& right, const FloatRows& out) {
  validate_weights(out);
  left.validate_shape("left", right.row_count, out.row_count);
  right.validate_shape("right", left.row_count, out.width);
#ifdef __x86_64__
  FloatMatrix a(left), b(right), c(kTileRows, out.width);
  for_each_tile<kTileRows>(0, out.row_count, [&](int64_t row, auto count) {
    multiply_tile<count()>({a.row_count ? a.get_row(0) + row : nullptr, 1, a.stride}, b.get_row(0), b.stride,
                           b.row_count, c.get_row(0), c.stride, c.width, false, nullptr);
    c.write(out, row, count);
  });
#endif
}

}  // namespace aiv::moe
