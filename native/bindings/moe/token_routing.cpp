// The messages of MoE calls. `pack_*` returns the buffer to send and each rank's byte count. `unpack_*` takes
// the received buffer and the same operands, and returns None if the calls of the ranks differ.
#include "moe/token_routing.h"

#include "bindings/moe/arrays.h"

namespace aiv::bindings {
namespace {

using moe::BufferCache;
using moe::ByteRows;
using moe::FloatRows;
using moe::Messages;

struct Routing : moe::TokenRouting {
  std::shared_ptr<BufferCache> cache = BufferCache::get_shared();

  Routing(const py::array& expert_ids, int64_t expert_count, int64_t rank, int64_t rank_count, bool is_flat,
          int64_t alignment)
      : TokenRouting(read_expert_ids(expert_ids, expert_count), rank, rank_count, is_flat, alignment) {}

  int64_t get_row_count() const { return get_expert_permutation().get_row_count(); }

  // An array like `source`, with `row_count` rows.
  py::array allocate_like(const py::array& source, int64_t row_count) const {
    std::vector<py::ssize_t> shape(source.shape(), source.shape() + source.ndim());
    shape[0] = row_count;
    return allocate_cached_array(*cache, source.dtype(), std::move(shape));
  }
};

ByteRows view_optional(const OptionalArray& array) { return array ? view_bytes(*array) : ByteRows{}; }

std::span<std::byte> view_buffer(const py::array& buffer) {
  const ByteRows bytes = view_bytes(buffer);
  return {bytes.data, static_cast<size_t>(bytes.get_total_bytes())};
}

// Allocates the buffer of `messages`, writes their headers and calls `pack` without the GIL.
py::tuple pack_messages(BufferCache& cache, Messages& messages, auto pack) {
  py::array buffer = allocate_cached_array(cache, py::dtype::of<uint8_t>(), {messages.get_total_bytes()});
  messages.write_headers(static_cast<std::byte*>(buffer.mutable_data()));
  {
    const ReleasedGil unlocked;
    pack();
  }
  py::list counts(messages.get_rank_count());
  for (int64_t rank = 0; rank < messages.get_rank_count(); ++rank)
    counts[rank] = messages.get_message_bytes()[rank];
  return py::make_tuple(buffer, counts);
}

moe::TokenOperands view_token_operands(const Routing& routing, const py::array& x,
                                       const OptionalArray& weights, const OptionalArray& scales) {
  const moe::TokenOperands operands{view_bytes(x), view_optional(weights), view_optional(scales)};
  const auto validate_rows = [&](const char* name, const ByteRows& rows) {
    if (rows.row_count == routing.get_token_count()) return;
    throw_bad_value(name, " has ", rows.row_count, " rows, but expert_ids has ", routing.get_token_count());
  };
  validate_rows("x", operands.rows);
  if (scales) validate_rows("scales", operands.scales);
  if (weights)
    view_floats(*weights).validate_shape("weights", routing.get_token_count(), routing.get_top_k());
  return operands;
}

py::tuple pack_tokens(const Routing& routing, std::string_view descriptor, const py::array& x,
                      const OptionalArray& weights, const OptionalArray& scales) {
  const moe::TokenOperands operands = view_token_operands(routing, x, weights, scales);
  Messages messages = routing.plan_tokens(descriptor, operands);
  return pack_messages(*routing.cache, messages, [&] { routing.pack_tokens(operands, messages); });
}

py::object unpack_tokens(Routing& routing, const py::array& buffer, std::string_view descriptor,
                         const py::array& x, const OptionalArray& weights, const OptionalArray& scales) {
  const moe::TokenOperands operands = view_token_operands(routing, x, weights, scales);
  const std::optional<Messages> messages = routing.receive_tokens(descriptor, operands, view_buffer(buffer));
  if (!messages) return py::none();

  const int64_t row_count = routing.get_row_count();
  const py::array tokens_out = routing.allocate_like(x, row_count);
  OptionalArray weights_out, scales_out;
  if (scales) scales_out = routing.allocate_like(*scales, row_count);
  if (weights) {
    weights_out = routing.is_flat() ? routing.allocate_like(*weights, row_count)
                                    : allocate_cached_array(*routing.cache, weights->dtype(), {row_count});
  }
  const moe::TokenOperands out{view_bytes(tokens_out), view_optional(weights_out), view_optional(scales_out)};
  {
    const ReleasedGil unlocked;
    routing.unpack_tokens(*messages, operands.rows, out);
  }
  const std::span<const int64_t> counts = routing.get_tokens_per_expert();
  return py::make_tuple(tokens_out, to_int64_array(counts, {std::ssize(counts)}), weights_out, scales_out);
}

FloatRows view_expert_rows(const Routing& routing, const py::array& array) {
  const FloatRows rows = view_floats(array);
  if (rows.row_count == routing.get_row_count()) return rows;
  throw_bad_value("expert_output has ", rows.row_count, " rows, but the dispatch of this handle delivered ",
                  routing.get_row_count());
}

// Received weights or their gradients.
FloatRows view_choice_values(const Routing& routing, const py::array& array) {
  const FloatRows values = view_floats(array);
  values.validate_shape("the received weights", routing.get_row_count(),
                        routing.is_flat() ? routing.get_top_k() : 1);
  return values;
}

FloatRows view_row_weights(const Routing& routing, const py::array& array) {
  if (routing.is_flat()) throw_bad_value("the flat layout has no weighted sum");
  return view_choice_values(routing, array);
}

py::object unpack_gradients(Routing& routing, const py::array& buffer, std::string_view descriptor,
                            const py::array& dy, const py::array& weight_array,
                            const OptionalArray& row_array) {
  const moe::TokenOperands operands = view_token_operands(routing, dy, {}, {});
  const FloatRows gradients = view_floats(dy), weights = view_row_weights(routing, weight_array);
  const FloatRows rows = row_array ? view_expert_rows(routing, *row_array) : gradients;
  if (rows.type != gradients.type || rows.width != gradients.width)
    throw_bad_value("the gradient differs from expert_output in dtype or width");
  const std::optional<Messages> messages = routing.receive_tokens(descriptor, operands, view_buffer(buffer));
  if (!messages) return py::none();

  const py::array rows_out = routing.allocate_like(dy, routing.get_row_count());
  OptionalArray weights_out;
  if (row_array) weights_out = routing.allocate_like(weight_array, routing.get_row_count());
  const FloatRows row_gradients = view_floats(rows_out);
  const FloatRows weight_gradients = weights_out ? view_floats(*weights_out) : FloatRows{};
  {
    const ReleasedGil unlocked;
    routing.unpack_gradients(*messages, gradients, weights, row_array ? &rows : nullptr, row_gradients,
                             weight_gradients);
  }
  return py::make_tuple(rows_out, weights_out);
}

struct SumOperands {
  FloatRows rows;
  std::optional<FloatRows> weights;
  const std::byte* values = nullptr;
  int64_t value_bytes = 0;

  SumOperands(const Routing& routing, const py::array& row_array, const OptionalArray& weight_array,
              const OptionalArray& value_array)
      : rows(view_expert_rows(routing, row_array)) {
    if (weight_array) weights = view_row_weights(routing, *weight_array);
    if (!value_array) return;
    values = view_choice_values(routing, *value_array).data;
    value_bytes = value_array->itemsize();
  }

  const FloatRows* get_weights() const { return weights ? &*weights : nullptr; }
};

py::tuple pack_sums(const Routing& routing, std::string_view descriptor, const py::array& rows,
                    const OptionalArray& weights, const OptionalArray& values) {
  const SumOperands operands(routing, rows, weights, values);
  Messages messages = routing.plan_sums(descriptor, operands.rows, operands.value_bytes);
  return pack_messages(*routing.cache, messages, [&] {
    routing.pack_sums(operands.rows, operands.get_weights(), operands.values, operands.value_bytes, messages);
  });
}

py::object unpack_sums(const Routing& routing, const py::array& buffer, std::string_view descriptor,
                       const py::array& rows, const OptionalArray& weights, const OptionalArray& values,
                       const OptionalArray& given_out) {
  const SumOperands operands(routing, rows, weights, values);
  const std::optional<Messages> messages =
      routing.receive_sums(descriptor, operands.rows, operands.value_bytes, view_buffer(buffer));
  if (!messages) return py::none();

  const int64_t token_count = routing.get_token_count();
  const py::array sums_out = given_out ? *given_out : routing.allocate_like(rows, token_count);
  const FloatRows sums = view_writable_floats(sums_out);
  sums.validate_shape("out", token_count, operands.rows.width);
  if (sums.type != operands.rows.type) throw_bad_type("out must have the dtype of expert_output");
  OptionalArray values_out;
  if (values)
    values_out = allocate_cached_array(*routing.cache, values->dtype(), {token_count, routing.get_top_k()});
  const ByteRows returned_values = view_optional(values_out);
  {
    const ReleasedGil unlocked;
    routing.unpack_sums(*messages, operands.rows, operands.get_weights(), sums, returned_values);
  }
  return py::make_tuple(sums_out, values_out);
}

// Messages that give every rank the same vector of `values`.
Messages plan_all_gather(const moe::CallIdentity& identity, const py::array& values, int64_t rank_count) {
  return {
      identity, std::vector<int64_t>(rank_count, 1), {view_bytes(values).get_total_bytes()}, moe::kNoIndex};
}

py::tuple pack_all_gather(std::string_view descriptor, int64_t handle_id, const py::array& value_array,
                          int64_t rank_count) {
  Messages messages = plan_all_gather({descriptor, handle_id}, value_array, rank_count);
  const ByteRows values = view_bytes(value_array);
  return pack_messages(*BufferCache::get_shared(), messages, [&] {
    for (int64_t rank = 0; rank < rank_count; ++rank)
      moe::copy_bytes(messages.get_section(rank, moe::kIdSection).data, values.data,
                      values.get_total_bytes());
  });
}

py::object unpack_all_gather(const py::array& buffer, std::string_view descriptor, int64_t handle_id,
                             const py::array& values, int64_t rank_count) {
  Messages messages = plan_all_gather({descriptor, handle_id}, values, rank_count);
  const std::vector<moe::MessageHeader> headers = moe::read_headers(view_buffer(buffer), rank_count);
  if (!messages.attach_received(view_buffer(buffer).data(), headers)) return py::none();
  const py::array gathered(values.dtype(), std::vector<py::ssize_t>{rank_count, values.size()});
  const ByteRows out = view_bytes(gathered);
  for (int64_t rank = 0; rank < rank_count; ++rank)
    moe::copy_bytes(out.get_row(rank), messages.get_section(rank, moe::kIdSection).data, out.row_bytes);
  return py::make_tuple(headers[0].sequence_number, gathered);
}

py::list read_call_identities(const py::array& buffer, int64_t rank_count) {
  py::list identities;
  for (const moe::MessageHeader& header : moe::read_headers(view_buffer(buffer), rank_count))
    identities.append(py::make_tuple(py::bytes(header.identity.descriptor), header.identity.handle_id));
  return identities;
}

}  // namespace

void bind_token_routing(py::module_ module) {
  py::class_<Routing>(module, "TokenRouting")
      .def(py::init<const py::array&, int64_t, int64_t, int64_t, bool, int64_t>())
      .def("get_token_count", [](const Routing& self) { return self.get_token_count(); })
      .def("get_rank_permutation", [](const Routing& self) { return self.get_rank_permutation(); })
      .def("get_expert_permutation", [](const Routing& self) { return self.get_expert_permutation(); })
      .def("get_receive_counts",
           [](const Routing& self) {
             return to_int64_array(self.get_receive_counts(), {self.get_rank_count()});
           })
      .def("get_local_expert_ids",
           [](const Routing& self) {
             const moe::Choices& ids = self.get_local_expert_ids();
             return to_int64_array(std::span(ids.group_ids), {ids.token_count, ids.slot_count});
           })
      .def("pack_tokens", &pack_tokens)
      .def("unpack_tokens", &unpack_tokens)
      .def("unpack_gradients", &unpack_gradients)
      .def("pack_sums", &pack_sums)
      .def("unpack_sums", &unpack_sums);
  module.def("pack_all_gather", &pack_all_gather)
      .def("unpack_all_gather", &unpack_all_gather)
      .def("read_call_identities", &read_call_identities);
}

}  // namespace aiv::bindings
