#pragma once

#include <span>
#include <string>

#include "bindings/module.h"
#include "launcher/release.h"

namespace aiv::bindings {

void bind_layouts(py::module_& module);
void bind_observer(py::module_& module);
void bind_planner(py::module_& module);
void bind_releases(py::module_& module);

// Throws if there is no release of that name.
const Release& require_release(const std::string& name);

inline py::bytes to_bytes(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace aiv::bindings
