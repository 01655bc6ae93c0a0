#include "bindings/module.h"

#include "bindings/released_gil.h"

namespace aiv::bindings {
namespace {

// The classes of pyhccl_aiv.errors. They live as long as the process.
struct ErrorTypes {
  py::handle runtime, mismatch, peer_lost, timeout, unsupported, out_of_memory;
} error_types;

void register_error_types(py::type runtime, py::type mismatch, py::type peer_lost, py::type timeout,
                          py::type unsupported, py::type out_of_memory) {
  error_types = {runtime.release(), mismatch.release(),    peer_lost.release(),
                 timeout.release(), unsupported.release(), out_of_memory.release()};
}

}  // namespace

void set_python_error(const Error& error) {
  // A long value may have been truncated in the middle of a character.
  const py::object message = py::bytes(error.what()).attr("decode")("utf-8", "replace");
  const auto raise = [&](py::handle type) {
    if (!type) return py::set_error(PyExc_RuntimeError, message);
    py::set_error(type, call_python(type, message, static_cast<int>(error.code())));
  };
  switch (error.kind()) {
    case ErrorKind::BadValue:
      return py::set_error(PyExc_ValueError, message);
    case ErrorKind::BadType:
      return py::set_error(PyExc_TypeError, message);
    case ErrorKind::Runtime:
      return raise(error.code() == hccl::Result::Oom ? error_types.out_of_memory : error_types.runtime);
    case ErrorKind::Mismatch:
      return raise(error_types.mismatch);
    case ErrorKind::PeerLost:
      return raise(error_types.peer_lost);
    case ErrorKind::Timeout:
      return raise(error_types.timeout);
    case ErrorKind::Unsupported:
      return raise(error_types.unsupported);
  }
}

}  // namespace aiv::bindings

PYBIND11_MODULE(_native, module) {
  using namespace pybind11::literals;
  module.def("register_error_types", &aiv::bindings::register_error_types, pybind11::kw_only(), "runtime"_a,
             "mismatch"_a, "peer_lost"_a, "timeout"_a, "unsupported"_a, "out_of_memory"_a);
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const aiv::Error& error) {
      aiv::bindings::set_python_error(error);
    }
  });
  aiv::bindings::bind_launcher(module.def_submodule("launcher"));
  aiv::bindings::bind_communicator(module.def_submodule("communicator"));
  aiv::bindings::bind_descriptor(module.def_submodule("descriptor"));
  aiv::bindings::bind_diagnostics(module.def_submodule("diagnostics"));
  aiv::bindings::bind_moe(module.def_submodule("moe"));
}
