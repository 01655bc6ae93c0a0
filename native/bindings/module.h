#pragma once

#include <pybind11/pybind11.h>

#include "support/error.h"

namespace aiv::bindings {

namespace py = pybind11;

void bind_launcher(py::module_ module);
void bind_communicator(py::module_ module);
void bind_descriptor(py::module_ module);
void bind_diagnostics(py::module_ module);
void bind_moe(py::module_ module);

// Sets the Python exception that corresponds to `error`.
void set_python_error(const Error& error);

}  // namespace aiv::bindings
