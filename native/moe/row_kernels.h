// The loops over one row. They are compiled once per instruction set, and all copies give the same bits.
// Rows may have any alignment.
#pragma once

#include <cstddef>
#include <cstdint>

namespace aiv::moe {

// float64 computes in double, and the other types in float.
enum FloatType { kFloat32, kFloat64, kFloat16, kBFloat16, kFloatTypeCount };

// One row of a weighted sum, with its weight in both compute types. A NaN weight must have no payload.
struct WeightedRow {
  const std::byte* data;
  float weight;
  double double_weight;
};

// A row of `u` is [gate | up], with `width` elements each. See swiglu.h.
template <typename Real>
struct SwigluKernels {
  void (*forward)(const Real* u, Real limit, int64_t width, Real* a);
  void (*backward)(const Real* da, const Real* u, Real limit, int64_t width, Real* du);
};

struct RowKernels {
  const char* instruction_set;
  struct OfType {
    // Adds `row_count` >= 1 rows in order, and rounds once.
    void (*sum)(const WeightedRow* rows, int64_t row_count, int64_t width, std::byte* out);
    double (*dot)(const std::byte* left, const std::byte* right, int64_t width);
    // Indexed by the type of `out`. Rounds to nearest even.
    void (*convert[kFloatTypeCount])(const std::byte* source, int64_t count, std::byte* out);
  } of_type[kFloatTypeCount];
  // A memcpy that writes past the caches. It has no fence, which would cost as much as copying a short row:
  // call `finish_streaming` after the last one.
  void (*stream_row)(std::byte* out, const std::byte* source, int64_t bytes);
  void (*finish_streaming)();
  SwigluKernels<float> float_swiglu;
  SwigluKernels<double> double_swiglu;
};

extern const RowKernels kBaselineKernels;
#ifdef __x86_64__
extern const RowKernels kAvx2Kernels;
extern const RowKernels kAvx512Kernels;
#endif

}  // namespace aiv::moe
