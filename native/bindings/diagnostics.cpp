// Process-wide error state, for the launchers.
#include "bindings/module.h"
#include "communicator/calls/unawaited_errors.h"

namespace aiv::bindings {

void bind_diagnostics(py::module_ module) {
  module.def("take_unawaited_errors", [] {
    py::list exceptions;
    for (const Error& error : take_unawaited_errors()) {
      set_python_error(error);
      exceptions.append(py::error_already_set().value());
    }
    return exceptions;
  });
}

}  // namespace aiv::bindings
