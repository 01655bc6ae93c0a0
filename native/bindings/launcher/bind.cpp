#include "bindings/launcher/bind.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "bindings/released_gil.h"
#include "launcher/binary_file.h"
#include "launcher/launcher.h"
#include "launcher/timeout.h"

namespace aiv::bindings {
namespace {

using Path = std::filesystem::path;
using ReleaseGil = py::call_guard<ReleasedGil>;

const Kernel& require_kernel(const std::string& name) {
  const Kernel* kernel = find_kernel(name);
  if (!kernel) throw_bad_value("there is no kernel named '", name, "'");
  return *kernel;
}

// Makes the context of `device` current. By default the thread keeps its context, or gets device 0's.
void use_device(const Launcher& launcher, std::optional<int32_t> device) {
  const Acl& acl = launcher.acl();
  aclrtContext context = nullptr;
  if (!device && acl.aclrtGetCurrentContext(&context) == ACL_SUCCESS) return;
  const aclError code = acl.aclInit(nullptr);
  if (code != ACL_ERROR_REPEAT_INITIALIZE) acl.check(code, "aclInit");
  acl.aclGetRecentErrMsg();  // Drops what the two calls above may have left.
  AIV_ACL(acl, aclrtSetDevice, device.value_or(0));
}

void launch(Launcher& launcher, const std::string& kernel, std::string args,
            std::optional<uint32_t> num_blocks, uintptr_t stream, int32_t timeout_seconds,
            const std::string& communicator) {
  launcher.launch_packed(require_kernel(kernel), std::as_writable_bytes(std::span(args)), num_blocks,
                         {reinterpret_cast<aclrtStream>(stream), timeout_seconds, communicator});
}

}  // namespace

void bind_launcher(py::module_ module) {
  py::class_<Launcher, std::unique_ptr<Launcher, py::nodelete>>(module, "Launcher")
      .def_static(
          "get_instance", [](const Path& home) -> Launcher& { return Launcher::get_instance(home); },
          py::return_value_policy::reference, ReleaseGil())
      .def("library_path", [](const Launcher& launcher) { return Path(launcher.acl().library_path()); })
      .def(
          "get_release", [](Launcher& launcher) { return launcher.get_release().name; }, ReleaseGil())
      .def("use_device", &use_device, ReleaseGil())
      .def("register_kernels", &Launcher::register_kernels, ReleaseGil())
      .def("unregister_kernels", &Launcher::unregister_kernels, ReleaseGil())
      .def("timeout_us", &Launcher::timeout_us, ReleaseGil())
      .def("launch", &launch, ReleaseGil());

  module.def(
      "is_registered",
      [](const std::string& kernel) { return Launcher::is_registered_anywhere(require_kernel(kernel)); },
      ReleaseGil());
  module.def("find_loaded_cann_home", [] {
    const std::string home = find_loaded_cann_home();
    return home.empty() ? std::nullopt : std::optional<Path>(home);
  });
  module.def("stub_key", [](uint32_t command, uint32_t type, uint32_t args_type) {
    return stub_key(hccl::Command{command}, hccl::DataType{type}, hccl::ArgsType{args_type});
  });
  module.def("binary_path",
             [](const Path& home, const std::string& binary) { return Path(get_binary_path(home, binary)); });
  module.def("read_binary", [](const Path& path) { return py::bytes(read_binary(path)); });
  module.def("validate_arguments", [](const std::string& kernel, const std::string& release,
                                      const std::string& args) {
    validate_arguments(require_kernel(kernel), require_release(release), std::as_bytes(std::span(args)));
  });
  module.def("timeout_us", [](int32_t seconds, uint64_t step_us) {
    return compute_timeout_us(seconds, [&] { return step_us; });
  });
  module.attr("MAX_TIMEOUT_US") = kMaxTimeoutUs;
  module.attr("MAX_TIMEOUT_STEPS") = kMaxTimeoutSteps;

  bind_layouts(module);
  bind_observer(module);
  bind_planner(module);
  bind_releases(module);
}

}  // namespace aiv::bindings
