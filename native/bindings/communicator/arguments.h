// Reads a collective's arguments. pybind11's own dispatch would cost as much as a whole small collective.
#pragma once

#include <array>

#include "bindings/communicator/numpy_api.h"
#include "communicator/types/call.h"

namespace aiv::bindings {

enum Parameter : uint8_t {
  kX,
  kSendCounts,
  kRecvCounts,
  kSendDispls,
  kRecvDispls,
  kCounts,
  kCountMatrix,
  kOp,
  kRoot,
  kOut,
  kAsyncOp,
  kParameterCount,
};

struct Signature {
  Operation operation;
  uint8_t required_count;    // The leading parameters that have no default.
  uint8_t positional_count;  // The leading parameters that need no keyword.
  uint8_t parameter_count;
  Parameter parameters[7];
  const char* method_name;
  const char* doc;
};

// Indexed by Parameter. Null where an argument was omitted, or is an optional None.
using Arguments = std::array<PyObject*, kParameterCount>;

void intern_parameter_names();
const char* get_name(Parameter parameter);
Arguments match_arguments(const Signature& signature, PyObject* const* values, Py_ssize_t positional_count,
                          PyObject* keywords);

// Reads one integer per rank, or for kCountMatrix one per pair of ranks.
void read_counts(PyObject* argument, Parameter parameter, uint32_t ranks, Counts& counts);
Reduction read_reduction(PyObject* op);
uint32_t read_root(PyObject* root, uint32_t ranks);

}  // namespace aiv::bindings
