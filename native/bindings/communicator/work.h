// Asynchronous calls, and their Python handle.
#pragma once

#include "bindings/communicator/python_call.h"

namespace aiv::bindings {

// Submits the call and returns its Work. `fields` is as in `run_observed`.
py::object start_async_call(Collectives& collectives, Operation operation, const Arguments& arguments,
                            uint64_t index, py::handle fields);

// Counts are read when a call is made, so this first waits for the asynchronous calls that write them.
void wait_for_counts(Core& core, const Arguments& arguments);

// Orders a call on NPU tensors after the communicator's asynchronous ones, and calls `begin_on_stream`.
void begin_npu_call(Core& core, PythonCall& call);

// Completes the copies to strided NPU outputs whose Work has not been awaited.
void finish_npu_calls(Core& core);

void bind_work(py::module_ module);

}  // namespace aiv::bindings
