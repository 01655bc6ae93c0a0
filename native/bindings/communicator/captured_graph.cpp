#include "bindings/communicator/captured_graph.h"

#include <algorithm>

#include "bindings/communicator/borrowed_array.h"
#include "bindings/communicator/rejection.h"

namespace aiv::bindings {

void CapturedGraph::add_array(py::handle owner, bool on_device) {
  (on_device ? npu_operands_ : host_owners_).push_back(py::reinterpret_borrow<py::object>(owner));
}

void CapturedGraph::add_tensor(py::handle tensor, bool is_output) {
  tensors_.push_back({py::reinterpret_borrow<py::object>(tensor), get_data_pointer(tensor), is_output});
}

void CapturedGraph::add_counts(Operation operation, Parameter parameter, py::handle argument,
                               const Counts& values) {
  counts_.push_back(
      {operation, parameter, py::reinterpret_borrow<py::object>(argument), {values.begin(), values.end()}});
}

void CapturedGraph::validate_counts(uint32_t ranks, const char* consequence) const {
  Counts current;
  for (const CapturedCounts& captured : counts_) {
    read_counts(captured.argument.ptr(), captured.parameter, ranks, current);
    const auto [now, before] = std::ranges::mismatch(current, captured.values);
    if (now == current.end()) continue;
    const auto index = now - current.begin();
    throw_bad_value(
        get_name(captured.parameter), "[",
        captured.parameter == kCountMatrix ? concat(index / ranks, "][", index % ranks) : concat(index),
        "] of a captured ", get_name(captured.operation), " has changed from ", *before, " to ", *now,
        consequence, ": capture a new graph, or capture with a copy of the counts");
  }
}

void CapturedGraph::validate_addresses() const {
  for (const py::object& operand : npu_operands_) call_method(operand, "validate_address");
  for (const CapturedTensor& captured : tensors_) {
    if (get_data_pointer(captured.tensor).equal(captured.address)) continue;
    throw_bad_value(
        "a captured tensor has moved to other memory, for example by share_memory_(), set_() or an "
        "assignment to .data: capture a new graph");
  }
}

void CapturedGraph::replay(Communicator& communicator) const {
  Call call(Operation::Replay);
  try {
    if (!graph_) throw_unsupported("the graph's capture has not ended, or ended with an error");
    validate_counts(communicator.topology().ranks, ", but a graph's counts are fixed");
    reject_in_npu_graph(communicator.device(), "a replay");
    validate_addresses();
    if (!npu_operands_.empty()) call.stream = get_current_stream(npu_operands_.front());
    for (const CapturedTensor& captured : tensors_) {
      if (captured.is_output) increment_version(captured.tensor);
    }
  } catch (const std::exception&) {
    reject_and_rethrow(communicator, call);
  }
  call.graph = graph_.get();
  {
    const ReleasedGil unlocked;
    communicator.run(call);
  }
  // The counts may be an output of the graph itself, or of an asynchronous call that was still queued.
  validate_counts(communicator.topology().ranks, " during the replay, which used the old value");
}

}  // namespace aiv::bindings
