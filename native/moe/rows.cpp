#include "moe/rows.h"

#include <cmath>

#include "support/error.h"

namespace aiv::moe {

std::vector<const RowKernels*> get_supported_kernels() {
  std::vector supported{&kBaselineKernels};
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) supported.push_back(&kAvx2Kernels);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    supported.push_back(&kAvx512Kernels);
#endif
  return supported;
}

bool has_bfloat16_instructions() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

const RowKernels* active_kernels = get_supported_kernels().back();

std::vector<double> FloatRows::read_all() const {
  std::vector<double> values(row_count * width);
  read(0, std::span(values));
  return values;
}

void FloatRows::validate_shape(const char* name, int64_t expected_rows, int64_t expected_width) const {
  if (row_count == expected_rows && width == expected_width) return;
  throw_bad_value(name, " must have the shape [", expected_rows, ", ", expected_width, "], not [", row_count,
                  ", ", width, "]");
}

void convert_rows(const FloatRows& source, const FloatRows& out) {
  out.validate_shape("out", source.row_count, source.width);
  source.get_kernels().convert[out.type](source.data, source.row_count * source.width, out.data);
}

void RowSum::add(const std::byte* row, double weight) {
  if (std::isnan(weight)) weight = NAN;
  terms_.push_back({row, static_cast<float>(weight), weight});
}

void RowSum::write(std::byte* out) {
  if (terms_.empty()) {
    zero_bytes(out, format_.row_bytes);
  } else if (terms_.size() == 1 && terms_[0].double_weight == 1) {
    if (out != terms_[0].data) copy_bytes(out, terms_[0].data, format_.row_bytes);
  } else {
    format_.get_kernels().sum(terms_.data(), std::ssize(terms_), format_.width, out);
  }
  terms_.clear();
}

}  // namespace aiv::moe
