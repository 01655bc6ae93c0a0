// Views of C-contiguous matrices at any alignment, and the choice of the kernels that process their rows.
#pragma once

#include <span>
#include <type_traits>
#include <vector>

#include "moe/row_kernels.h"

namespace aiv::moe {

// The kernels that this CPU can run, the fastest last.
std::vector<const RowKernels*> get_supported_kernels();

// Whether the CPU has AVX512-BF16, as every CPU with AMX does.
bool has_bfloat16_instructions();

// Initially the fastest. Tests select each in turn.
extern const RowKernels* active_kernels;

constexpr int64_t get_element_bytes(FloatType type) {
  return type == kFloat64 ? 8 : type == kFloat32 ? 4 : 2;
}

// Rows of any element type, which can only be copied.
struct ByteRows {
  std::byte* data = nullptr;
  int64_t row_count = 0;
  int64_t row_bytes = 0;

  std::byte* get_row(int64_t index) const { return data + index * row_bytes; }
  int64_t get_total_bytes() const { return row_count * row_bytes; }
};

struct FloatRows : ByteRows {
  int64_t width = 0;
  FloatType type = kFloat32;

  const RowKernels::OfType& get_kernels() const { return active_kernels->of_type[type]; }

  // Converts `values.size()` elements, starting at row `index`. `Real` is float or double.
  template <typename Real>
  void read(int64_t index, std::span<Real> values) const {
    get_kernels().convert[kTypeOf<Real>](get_row(index), values.size(),
                                         std::as_writable_bytes(values).data());
  }

  template <typename Real>
  void write(int64_t index, std::span<Real> values) const {
    active_kernels->of_type[kTypeOf<Real>].convert[type](std::as_bytes(values).data(), values.size(),
                                                         get_row(index));
  }

  std::vector<double> read_all() const;

  // Throws a BadValue error that names the matrix.
  void validate_shape(const char* name, int64_t expected_rows, int64_t expected_width) const;

 private:
  template <typename Real>
  static constexpr FloatType kTypeOf = sizeof(Real) == sizeof(double) ? kFloat64 : kFloat32;
};

// Copies `source` to `out`, which has the same shape and any type.
void convert_rows(const FloatRows& source, const FloatRows& out);

// As memcpy, but the pointers may be null if `bytes` is 0.
inline void copy_bytes(void* out, const void* source, int64_t bytes) {
  if (bytes != 0) __builtin_memcpy(out, source, bytes);
}

inline void zero_bytes(void* out, int64_t bytes) {
  if (bytes != 0) __builtin_memset(out, 0, bytes);
}

// Accumulates the terms of one output row.
class RowSum {
 public:
  // The terms and the result have the width and type of `format`.
  explicit RowSum(const FloatRows& format) : format_(format) {}

  void add(const std::byte* row, double weight = 1);

  // Writes the sum, which is zero without terms, and starts the next one.
  void write(std::byte* out);

 private:
  const FloatRows format_;
  std::vector<WeightedRow> terms_;
};

}  // namespace aiv::moe
