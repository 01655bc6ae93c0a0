#include "bindings/communicator/callbacks.h"

namespace aiv::bindings {

Callbacks callbacks;

// NumPy is imported here rather than with the extension, as `pyhccl-aiv run` first sizes its thread pools.
void bind_callbacks(py::module_ module) {
  module.def("register_callbacks", [](const py::kwargs& functions) {
    if (PyArray_ImportNumPyAPI() < 0) throw py::error_already_set();
    const auto get = [&](const char* name) { return py::object(functions[name]).release(); };
    callbacks = {get("create_operand"),    get("describe_dtype"),   get("find_dlpack_dtype"),
                 get("find_exchange_api"), get("get_autograd_api"), get("is_npu_capturing"),
                 get("may_overlap"),       get("prepare_gradient"), get("reduce_arrays")};
  });
}

}  // namespace aiv::bindings
