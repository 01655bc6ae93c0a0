// A graph with the Python objects that its replays depend on. Every function needs the GIL.
#pragma once

#include "bindings/communicator/arguments.h"
#include "communicator/communicator.h"

namespace aiv::bindings {

class CapturedGraph {
 public:
  // `owner` keeps the memory of an input or output alive.
  void add_array(py::handle owner, bool on_device);
  void add_tensor(py::handle tensor, bool is_output);

  // `values` are what the call read from `argument`. The launch holds a copy of them.
  void add_counts(Operation operation, Parameter parameter, py::handle argument, const Counts& values);

  void finish(std::unique_ptr<Graph> graph) { graph_ = std::move(graph); }
  void replay(Communicator& communicator) const;

 private:
  struct CapturedCounts {
    Operation operation;
    Parameter parameter;
    py::object argument;
    std::vector<uint64_t> values;
  };

  struct CapturedTensor {
    py::object tensor;
    py::object address;  // Its `data_ptr()` at the capture.
    bool is_output;
  };

  // `consequence` ends the error message.
  void validate_counts(uint32_t ranks, const char* consequence) const;
  void validate_addresses() const;

  std::vector<py::object> host_owners_;
  std::vector<py::object> npu_operands_;
  std::vector<CapturedTensor> tensors_;
  std::vector<CapturedCounts> counts_;
  std::unique_ptr<Graph> graph_;  // Null unless the capture has succeeded.
};

}  // namespace aiv::bindings
