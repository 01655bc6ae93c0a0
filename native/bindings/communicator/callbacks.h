// The Python functions that handle what the fast paths do not. Python registers them once, at import.
#pragma once

#include "bindings/communicator/numpy_api.h"
#include "bindings/released_gil.h"

namespace aiv::bindings {

// Each is documented at the Python function of the same name, and lives as long as the process.
struct Callbacks {
  py::handle create_operand, describe_dtype, find_dlpack_dtype, find_exchange_api, get_autograd_api,
      is_npu_capturing, may_overlap, prepare_gradient, reduce_arrays;
};

extern Callbacks callbacks;

void bind_callbacks(py::module_ module);

}  // namespace aiv::bindings
