#include "bindings/communicator/python_call.h"

#include <utility>

#include "bindings/communicator/rejection.h"
#include "communicator/calls/validation.h"
#include "reduction/float_mode.h"

namespace aiv::bindings {
namespace {

constexpr const char* kModeNames[] = {"blocking", "async", "captured"};  // Indexed by PythonCall::Mode.

void add_counts(py::handle fields, const char* name, const Counts& counts) {
  py::list values;
  for (const uint64_t count : counts) values.append(count);
  if (!counts.empty()) fields[name] = values;
}

void release_with_gil(PyObject* object) {
  if (!Py_IsInitialized()) return;
  const py::gil_scoped_acquire locked;
  Py_DECREF(object);
}

}  // namespace

// Calls `visit(parameter, counts)` for each argument of counts or displacements that was given.
template <typename Visit>
void PythonCall::for_each_count_argument(const Arguments& arguments, Visit visit) {
  const auto visit_if_given = [&](Parameter parameter, Counts& counts) {
    if (arguments[parameter]) visit(parameter, counts);
  };
  visit_if_given(kSendCounts, send_counts);
  visit_if_given(kRecvCounts, recv_counts);
  visit_if_given(kSendDispls, send_displs);
  visit_if_given(kRecvDispls, recv_displs);
  visit_if_given(kCountMatrix, count_matrix);
  visit_if_given(kCounts, operation == Operation::AllGatherV ? recv_counts : send_counts);
}

void PythonCall::prepare(Collectives& collectives, const Arguments& arguments, Mode mode, uint64_t index) {
  mode_ = mode;
  if (operation == Operation::Barrier || operation == Operation::ExchangeCounts)
    reject_in_npu_graph(communicator_.device(), get_name(operation));
  if (operation == Operation::Barrier) return;
  const Topology& topology = communicator_.topology();
  if (operation == Operation::ExchangeCounts) {
    Counts counts;
    read_counts(arguments[kSendCounts], kSendCounts, topology.ranks, counts);
    const npy_intp length = topology.ranks;
    x_.borrow(take_reference(PyArray_SimpleNew(1, &length, NPY_INT64)).ptr(), "send_counts", Access::Read,
              true);
    std::ranges::copy(counts, reinterpret_cast<uint64_t*>(input.data));
    return prepare_output();
  }

  if (arguments[kRoot]) root = read_root(arguments[kRoot], topology.ranks);
  if (operation == Operation::AllReduce || operation == Operation::ReduceScatter ||
      operation == Operation::ReduceScatterV) {
    reduction = arguments[kOp] ? read_reduction(arguments[kOp]) : Reduction::Sum;
  }
  for_each_count_argument(arguments, [&](Parameter parameter, Counts& counts) {
    read_counts(arguments[parameter], parameter, topology.ranks, counts);
  });
  exchanges_counts =
      (operation == Operation::AllToAllV || operation == Operation::AllGatherV) && recv_counts.empty();

  const bool is_broadcast = operation == Operation::Broadcast;
  writes_argument_ = is_broadcast ? root != topology.rank : arguments[kOut] != nullptr;
  const bool retains_storage = mode != Mode::Blocking;
  x_.borrow(arguments[kX], "x", is_broadcast && writes_argument_ ? Access::Write : Access::Read,
            retains_storage);
  if (!input.on_device) reject_in_npu_graph(communicator_.device(), "an array in host memory");
  if (collectives.is_flat) x_.flatten();
  validate_input(*this, topology.rank, topology.ranks);

  if (is_broadcast) {
    output = input;
  } else {
    if (arguments[kOut]) {
      out_.borrow(arguments[kOut], "out", Access::Write, retains_storage);
      if (collectives.is_flat) out_.flatten();
    }
    if (!exchanges_counts) prepare_output();
  }
  if (input.on_device || output.on_device) validate_devices();
  if ((x_.is_tensor() || out_.is_tensor()) && !collectives.is_flat) prepare_autograd(collectives, index);
}

void PythonCall::prepare_output() {
  const Topology& topology = communicator_.topology();
  const bool may_have_gaps = !recv_displs.empty();
  const uint64_t row_count = count_result_rows(*this, topology.rank, topology.ranks);
  if (writes_argument_) return validate_output(*this, row_count);
  out_.create_result(x_, operation == Operation::AllReduce ? std::nullopt : std::optional(row_count),
                     communicator_.device(), mode_ == Mode::Captured, may_have_gaps);
}

void PythonCall::prepare_autograd(Collectives& collectives, uint64_t index) {
  const py::handle x = x_.get_object();
  const py::handle out = writes_argument_ && out_.get_object() ? out_.get_object() : Py_None;
  const bool has_out_tensor = writes_argument_ && out_.is_tensor() && !out.is(x);
  if ((x_.is_tensor() && requires_grad(x)) || (has_out_tensor && requires_grad(out)) ||
      is_forward_ad_enabled()) [[unlikely]] {
    const py::dict fields;
    describe(fields);
    py::object attach =
        call_python(callbacks.prepare_gradient, py::handle(&collectives.ob_base), get_name(operation), index,
                    x, out, fields, kModeNames[static_cast<size_t>(mode_)]);
    if (!attach.is_none()) attach_result_ = std::move(attach);
  }
  // A call that fails may have written part of its output, so the version is incremented before it starts.
  increments_version_ = writes_argument_ && get_written().is_tensor() && mode_ != Mode::Captured;
  if (increments_version_) increment_version(get_written().get_object());
}

void PythonCall::validate_devices() const {
  if (output.element && input.on_device != output.on_device)
    throw_bad_value("x and out must both be on the NPU, or both on the host");
  const Device& device = communicator_.device();
  for (const auto& [array, view] : {std::pair{&x_, &input}, std::pair{&out_, &output}}) {
    if (array->get_object() && view->on_device && array->get_device_index() != device.index) {
      throw_bad_value(array == &x_ ? "x" : "out", " is on NPU ", array->get_device_index(),
                      ", but this rank uses NPU ", device.index);
    }
  }
}

void PythonCall::begin_on_stream() {
  py::list operands;
  operands.append(x_.get_owner());
  if (out_.get_object()) operands.append(out_.get_owner());
  npu_operands_.reset(operands.release().ptr(), release_with_gil);
  x_.copy_in();
  out_.copy_in();
  is_copy_out_pending_ = writes_argument_ && output.is_staged;
  stream = get_current_npu_stream();
}

void PythonCall::end_on_stream() {
  if (std::exchange(is_copy_out_pending_, false)) get_written().copy_out();
  if (mode_ == Mode::Async && output.on_device && std::exchange(increments_version_, false))
    increment_version(get_written().get_object());
}

void PythonCall::prepare_inputs() {
  if (input.on_device || (!input.is_staged && !output.is_staged)) return;
  const py::gil_scoped_acquire locked;
  x_.copy_in();
  out_.copy_in();  // Rows that the call does not write keep their values.
}

void PythonCall::bind_output() {
  const py::gil_scoped_acquire locked;
  try {
    prepare_output();
    if (npu_operands_) py::handle(npu_operands_.get()).attr("append")(out_.get_owner());
  } catch (const py::error_already_set& error) {
    if (const std::optional<Error> reason = to_rejection(error)) throw *reason;
    throw;
  }
}

void PythonCall::reduce_on_host(std::byte* out, std::span<const std::byte* const> sources, uint64_t count,
                                reduction::Order order) {
  const py::gil_scoped_acquire locked;
  const auto view = [&](const std::byte* data) {
    return create_ndarray(const_cast<std::byte*>(data), std::array{static_cast<ptrdiff_t>(count)},
                          static_cast<const Dtype*>(input.element)->descr);
  };
  py::list arrays, steps;
  for (const std::byte* source : sources) arrays.append(view(source));
  reduction::for_each_step(
      order, static_cast<uint32_t>(sources.size()),
      [&](uint32_t target, uint32_t source) { steps.append(py::make_tuple(target, source)); });
  const reduction::StandardFloatMode float_mode;
  call_python(callbacks.reduce_arrays, view(out), arrays, get_name(reduction), steps);
}

void PythonCall::write_back() {
  const bool copies = writes_argument_ && output.is_staged && !output.on_device;
  // Autograd may have saved the tensor while the call was in flight.
  const bool increments_again = !output.on_device && increments_version_ && mode_ == Mode::Async;
  if (!copies && !increments_again) return;
  const py::gil_scoped_acquire locked;
  if (copies) get_written().copy_out();
  if (increments_again) increment_version(get_written().get_object());
}

py::object PythonCall::get_result() {
  if (operation == Operation::Barrier) return py::none();
  if (attach_result_) [[unlikely]] {
    const py::object attach = std::move(attach_result_);
    const py::dict fields;
    describe(fields);
    add_counts(fields, "send_displs", send_displs);
    add_counts(fields, "recv_displs", recv_displs);
    attached_result_ = call_python(attach, out_.get_object(), fields);
  }
  return attached_result_ ? attached_result_ : py::reinterpret_borrow<py::object>(get_written().get_object());
}

void PythonCall::describe(py::handle fields) const {
  if (!input.element) return;
  fields["dtype"] =
      take_reference(PyUnicode_DecodeUTF8(input.element->name, std::strlen(input.element->name), "replace"));
  fields["input_bytes"] = input.bytes();
  if (output.element) fields["output_bytes"] = output.bytes();
  if (reduction != Reduction::None) fields["op"] = get_name(reduction);
  if (operation == Operation::Broadcast) fields["root"] = root;
  add_counts(fields, "send_counts", send_counts);
  add_counts(fields, "recv_counts", recv_counts);
}

void PythonCall::add_to_graph(CapturedGraph& captured, const Arguments& arguments) {
  captured.add_array(x_.get_owner(), input.on_device);
  captured.add_array(get_written().get_owner(), output.on_device);
  if (x_.is_tensor())
    captured.add_tensor(x_.get_object(), operation == Operation::Broadcast && writes_argument_);
  if (out_.is_tensor()) captured.add_tensor(out_.get_object(), true);
  for_each_count_argument(arguments, [&](Parameter parameter, const Counts& counts) {
    captured.add_counts(operation, parameter, arguments[parameter], counts);
  });
}

}  // namespace aiv::bindings
