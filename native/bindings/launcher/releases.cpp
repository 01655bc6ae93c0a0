// Exports the kernel and release tables, and lets Python identify the release of an install.
#include <pybind11/stl/filesystem.h>

#include "bindings/launcher/bind.h"
#include "bindings/released_gil.h"

namespace aiv::bindings {
namespace {

// Set once, when Python imports the launcher, and never released.
py::handle detector_callback;

// The callback returns an error as text, so that native callers can handle it as any other `Error`.
const Release& detect_release(const std::string& home) {
  const py::gil_scoped_acquire locked;
  const py::tuple result =
      call_python(py::reinterpret_borrow<py::object>(detector_callback), std::filesystem::path(home));
  if (result[0].is_none()) throw_runtime(hccl::Result::Unavail, result[1].cast<std::string>());
  return require_release(result[0].cast<std::string>());
}

py::list list_kernels(const std::string& release_name) {
  const Release& release = require_release(release_name);
  py::list rows;
  for (const Kernel& kernel : kKernels) {
    if (!release.has_kernel(kernel)) continue;
    rows.append(py::make_tuple(
        kernel.name, release.get_binary(kernel), kernel.op, static_cast<uint32_t>(kernel.command),
        static_cast<uint32_t>(kernel.type), static_cast<uint32_t>(kernel.args_type),
        static_cast<uint32_t>(release.args_version), static_cast<uint32_t>(kernel.get_args_struct())));
  }
  return rows;
}

}  // namespace

const Release& require_release(const std::string& name) {
  for (const Release& release : kReleases) {
    if (name == release.name) return release;
  }
  throw_bad_value("there is no CANN release named '", name, "'");
}

void bind_releases(py::module_& module) {
  py::list names;
  for (const Release& release : kReleases) names.append(release.name);
  module.attr("RELEASES") = py::tuple(names);
  module.attr("DEFAULT_RELEASE") = kDefaultRelease.name;
  module.def("list_kernels", &list_kernels);
  module.def("register_release_detector", [](py::object callback) {
    detector_callback = callback.release();
    release_detector.store(detect_release);
  });
}

}  // namespace aiv::bindings
