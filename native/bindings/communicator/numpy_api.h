// NumPy's C API, whose table is static to the bindings' one translation unit. callbacks.cpp imports it.
#pragma once

#include "bindings/module.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#include <numpy/arrayobject.h>

namespace aiv::bindings {

// Takes ownership of the new reference that a C API function returned, or throws the error that it set.
inline py::object take_reference(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

}  // namespace aiv::bindings
