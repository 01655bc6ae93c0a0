// A Call whose arrays are Python objects.
#pragma once

#include "bindings/communicator/borrowed_array.h"
#include "bindings/communicator/core.h"

namespace aiv::bindings {

// The base of the public Communicator class.
struct Collectives {
  PyObject ob_base;
  PyObject* owner;  // The Python object of `core`.
  Core* core;
  bool is_flat;  // Its calls take arrays as 1-D, and bypass autograd and the version counters.
};

// Its overrides acquire the GIL themselves. Its other functions and its destructor need the GIL.
class PythonCall : public Call {
 public:
  enum class Mode : uint8_t { Blocking, Async, Captured };

  PythonCall(Communicator& communicator, Operation what) : Call(what), communicator_(communicator) {}

  // Reads and validates the arguments, and creates the result if its size is known. `index` is the position
  // of the call among those of its communicator.
  void prepare(Collectives& collectives, const Arguments& arguments, Mode mode, uint64_t index);

  void prepare_inputs() override;
  void bind_output() override;
  void reduce_on_host(std::byte* out, std::span<const std::byte* const> sources, uint64_t count,
                      reduction::Order order) override;
  void write_back() override;
  std::shared_ptr<void> retain_storage() override { return npu_operands_; }

  // For a call on NPU tensors. The first comes just before the call is run or queued, and returns with all of
  // its operators on `stream`. The second comes once the current stream waits for the call.
  bool has_staged_npu_tensor() const { return input.on_device && (input.is_staged || output.is_staged); }
  void begin_on_stream();
  void end_on_stream();
  bool needs_end_on_stream() const { return is_copy_out_pending_; }
  aclrtStream get_current_npu_stream() const {
    return input.on_device ? get_current_stream(x_.get_owner()) : nullptr;
  }

  // Returns the argument that the call overwrites if that could hold counts, and otherwise null.
  py::handle get_integer_output() const {
    const bool is_match =
        writes_argument_ && !input.on_device && input.element->kind == Element::Kind::Integer;
    return is_match ? get_written().get_object() : py::handle();
  }

  // After the call has succeeded. The first use attaches the result to the autograd graph.
  py::object get_result();

  // Adds the sizes, dtype, op, root and counts to the dict `fields`, as plain values.
  void describe(py::handle fields) const;

  // Records what a replay of the call depends on.
  void add_to_graph(CapturedGraph& captured, const Arguments& arguments);

 private:
  template <typename Visit>
  void for_each_count_argument(const Arguments& arguments, Visit visit);
  void prepare_output();
  void prepare_autograd(Collectives& collectives, uint64_t index);
  void validate_devices() const;
  const BorrowedArray& get_written() const { return operation == Operation::Broadcast ? x_ : out_; }

  Communicator& communicator_;
  BorrowedArray x_{input};
  BorrowedArray out_{output};
  Mode mode_ = Mode::Blocking;
  bool writes_argument_ = false;  // The call overwrites `out`, or the `x` of a broadcast.
  bool increments_version_ = false;
  bool is_copy_out_pending_ = false;
  std::shared_ptr<PyObject> npu_operands_;  // A list. Any thread may release it.
  py::object attach_result_;                // From `prepare_gradient`, until it is used.
  py::object attached_result_;
};

}  // namespace aiv::bindings
