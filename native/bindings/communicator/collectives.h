#pragma once

#include "bindings/module.h"

namespace aiv::bindings {

// Adds the type whose methods are the collectives, and the package-level functions of the same names.
void bind_collectives(py::module_ module);

}  // namespace aiv::bindings
