#include "moe/swiglu.h"

namespace aiv::moe {
namespace {

// Calls `work` with the kernels of the operands' compute type.
template <typename... Operands>
void call_with_kernels(auto work, const Operands&... operands) {
  ((operands.type == kFloat64) || ...) ? work(active_kernels->double_swiglu)
                                       : work(active_kernels->float_swiglu);
}

}  // namespace

void compute_swiglu(const FloatRows& u, const FloatRows& a, float limit) {
  u.validate_shape("u", a.row_count, 2 * a.width);
  const auto work = [&]<typename Real>(const SwigluKernels<Real>& kernels) {
    std::vector<Real> u_row(u.width), a_row(a.width);
    for (int64_t row = 0; row < a.row_count; ++row) {
      u.read(row, std::span(u_row));
      kernels.forward(u_row.data(), limit, a.width, a_row.data());
      a.write(row, std::span(a_row));
    }
  };
  call_with_kernels(work, u, a);
}

void compute_swiglu_gradient(const FloatRows& da, const FloatRows& u, const FloatRows& du, float limit) {
  u.validate_shape("u", da.row_count, 2 * da.width);
  du.validate_shape("du", da.row_count, 2 * da.width);
  const auto work = [&]<typename Real>(const SwigluKernels<Real>& kernels) {
    std::vector<Real> u_row(u.width), da_row(da.width), du_row(du.width);
    for (int64_t row = 0; row < da.row_count; ++row) {
      u.read(row, std::span(u_row));
      da.read(row, std::span(da_row));
      kernels.backward(da_row.data(), u_row.data(), limit, da.width, du_row.data());
      du.write(row, std::span(du_row));
    }
  };
  call_with_kernels(work, da, u, du);
}

}  // namespace aiv::moe
