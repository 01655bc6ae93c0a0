// The permutation and the elementwise operators of the MoE layer.
#include <cmath>

#include "bindings/moe/arrays.h"
#include "moe/swiglu.h"
#include "moe/thin_matmul.h"

namespace aiv::bindings {
namespace {

using moe::BufferCache;
using moe::FloatRows;
using moe::Permutation;

void validate_operands(const Permutation& permutation, const FloatRows& tokens, const FloatRows& rows) {
  tokens.validate_shape("tokens", permutation.get_token_count(), rows.width);
  rows.validate_shape("rows", permutation.get_row_count(), tokens.width);
  if (tokens.type != rows.type) throw_bad_type("tokens and rows must have the same dtype");
}

FloatRows validate_weights(const Permutation& permutation, const FloatRows& weights) {
  weights.validate_shape("weights", permutation.get_token_count(), permutation.get_slot_count());
  return weights;
}

std::vector<double> read_weights(const Permutation& permutation, const OptionalArray& weights) {
  return weights ? validate_weights(permutation, view_floats(*weights)).read_all() : std::vector<double>();
}

void permute(const Permutation& permutation, const py::array& token_array, const py::array& out_array,
             const OptionalArray& weight_array) {
  const FloatRows tokens = view_floats(token_array), out = view_writable_floats(out_array);
  validate_operands(permutation, tokens, out);
  const std::vector<double> weights = read_weights(permutation, weight_array);
  const ReleasedGil unlocked;
  permutation.permute_scaled(get_row_addresses(tokens), weights, out);
}

void unpermute(const Permutation& permutation, const py::array& row_array, const py::array& out_array,
               const OptionalArray& weight_array) {
  const FloatRows rows = view_floats(row_array), out = view_writable_floats(out_array);
  validate_operands(permutation, out, rows);
  const std::vector<double> weights = read_weights(permutation, weight_array);
  const ReleasedGil unlocked;
  moe::RowSum sum(rows);
  for (int64_t token = 0; token < out.row_count; ++token)
    permutation.sum_token(token, rows, weights, sum, out.get_row(token));
}

void compute_dot_products(const Permutation& permutation, const py::array& row_array,
                          const py::array& token_array, const py::array& out_array) {
  const FloatRows rows = view_floats(row_array), tokens = view_floats(token_array);
  validate_operands(permutation, tokens, rows);
  const FloatRows out = validate_weights(permutation, view_writable_floats(out_array));
  const ReleasedGil unlocked;
  std::vector<double> products = permutation.compute_dot_products(get_row_addresses(tokens), rows);
  out.write(0, std::span(products));
}

void convert_rows(const py::array& source_array, const py::array& out_array) {
  const FloatRows source = view_floats(source_array), out = view_writable_floats(out_array);
  const ReleasedGil unlocked;
  moe::convert_rows(source, out);
}

void compute_swiglu(const py::array& u_array, const py::array& a_array, std::optional<float> limit) {
  const FloatRows u = view_floats(u_array), a = view_writable_floats(a_array);
  const ReleasedGil unlocked;
  moe::compute_swiglu(u, a, limit.value_or(INFINITY));
}

void compute_swiglu_gradient(const py::array& da_array, const py::array& u_array, const py::array& du_array,
                             std::optional<float> limit) {
  const FloatRows da = view_floats(da_array), u = view_floats(u_array), du = view_writable_floats(du_array);
  const ReleasedGil unlocked;
  moe::compute_swiglu_gradient(da, u, du, limit.value_or(INFINITY));
}

void multiply_by_weights(const py::array& row_array, const py::array& weight_array, bool is_transposed,
                         const py::array& out_array) {
  const FloatRows rows = view_floats(row_array), weights = view_floats(weight_array);
  const FloatRows out = view_writable_floats(out_array);
  const ReleasedGil unlocked;
  moe::multiply_by_weights(rows, weights, is_transposed, out);
}

void compute_weight_gradient(const py::array& left_array, const py::array& right_array,
                             const py::array& out_array) {
  const FloatRows left = view_floats(left_array), right = view_floats(right_array);
  const FloatRows out = view_writable_floats(out_array);
  const ReleasedGil unlocked;
  moe::compute_weight_gradient(left, right, out);
}

std::vector<std::string> get_instruction_sets() {
  std::vector<std::string> names;
  for (const moe::RowKernels* kernels : moe::get_supported_kernels())
    names.push_back(kernels->instruction_set);
  return names;
}

void set_instruction_set(std::string_view name) {
  for (const moe::RowKernels* kernels : moe::get_supported_kernels()) {
    if (kernels->instruction_set != name) continue;
    moe::active_kernels = kernels;
    return;
  }
  throw_bad_value("this CPU does not support the instruction set ", name);
}

}  // namespace

void bind_moe(py::module_ module) {
  py::class_<BufferCache, std::shared_ptr<BufferCache>>(module, "BufferCache")
      .def_static("get_shared", &BufferCache::get_shared)
      .def("allocate", &allocate_cached_array)
      .def("trim", &BufferCache::trim);
  py::class_<Permutation>(module, "Permutation")
      .def(py::init([](const py::array& expert_ids, int64_t expert_count) {
        return Permutation(read_expert_ids(expert_ids, expert_count));
      }))
      .def("get_group_sizes",
           [](const Permutation& self) {
             return to_int64_array(self.get_group_sizes(), {std::ssize(self.get_group_sizes())});
           })
      .def("get_row_indices",
           [](const Permutation& self) {
             return to_int64_array(self.get_row_indices(), {self.get_token_count(), self.get_slot_count()});
           })
      .def("permute", &permute)
      .def("unpermute", &unpermute)
      .def("compute_dot_products", &compute_dot_products);
  module.def("convert_rows", &convert_rows)
      .def("compute_swiglu", &compute_swiglu)
      .def("compute_swiglu_gradient", &compute_swiglu_gradient)
      .def("supports_thin_matmul", &moe::supports_thin_matmul)
      .def("multiply_by_weights", &multiply_by_weights)
      .def("compute_weight_gradient", &compute_weight_gradient)
      .def("has_bfloat16_instructions", &moe::has_bfloat16_instructions)
      .def("get_instruction_sets", &get_instruction_sets)
      .def("set_instruction_set", &set_instruction_set);
  module.attr("THIN_MATMUL_ALIGNMENT") = moe::kThinMatmulAlignment;
  bind_tensor_views(module);
  bind_token_routing(module);
}

}  // namespace aiv::bindings
