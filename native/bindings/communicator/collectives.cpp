// The hot entry points: each borrows its arrays, releases the GIL and forwards the call.
#include "bindings/communicator/collectives.h"

#include <utility>

#include "bindings/communicator/rejection.h"
#include "bindings/communicator/signatures.h"
#include "bindings/communicator/work.h"

namespace aiv::bindings {
namespace {

constexpr char kNotConstructible[] = "a Communicator comes from init(), spawn() or split()";

PyTypeObject* collectives_type;
PyObject* default_collectives;

py::object run_collective(Collectives& collectives, const Signature& signature, PyObject* const* values,
                          Py_ssize_t positional_count, PyObject* keywords, py::handle fields) {
  Core& core = *collectives.core;
  Communicator& communicator = *core.communicator;
  communicator.check_not_inherited();
  const uint64_t index = ++core.call_count;
  const bool is_captured = communicator.is_capturing();
  PythonCall call(communicator, signature.operation);
  Arguments arguments;
  bool is_async = false;
  try {
    arguments = match_arguments(signature, values, positional_count, keywords);
    is_async = arguments[kAsyncOp] && py::bool_(py::reinterpret_borrow<py::object>(arguments[kAsyncOp]));
    if (!core.integer_calls.empty()) [[unlikely]]
      wait_for_counts(core, arguments);
    if (!is_async) {
      call.prepare(collectives, arguments,
                   is_captured ? PythonCall::Mode::Captured : PythonCall::Mode::Blocking, index);
      if (fields) call.describe(fields);
      if (call.input.on_device) begin_npu_call(core, call);
    }
  } catch (const std::exception&) {
    reject_and_rethrow(communicator, call);
  }
  if (is_async) return start_async_call(collectives, signature.operation, arguments, index, fields);
  {
    const ReleasedGil unlocked;
    communicator.run(call);
  }
  call.write_back();
  if (call.input.on_device) call.end_on_stream();
  if (is_captured && core.capture) call.add_to_graph(*core.capture, arguments);
  if (fields && call.exchanges_counts) call.describe(fields);
  return call.get_result();
}

template <size_t kIndex>
PyObject* call_on_communicator(PyObject* self, PyObject* const* values, Py_ssize_t positional_count,
                               PyObject* keywords) {
  return translate_exceptions([&] {
    auto& collectives = *reinterpret_cast<Collectives*>(self);
    if (!collectives.core) throw_bad_type(kNotConstructible);
    return run_observed(*collectives.core, get_name(kSignatures[kIndex].operation), [&](py::handle fields) {
      return run_collective(collectives, kSignatures[kIndex], values, positional_count, keywords, fields);
    });
  });
}

template <size_t kIndex>
PyObject* call_on_default(PyObject*, PyObject* const* values, Py_ssize_t positional_count,
                          PyObject* keywords) {
  if (const auto self = py::reinterpret_borrow<py::object>(default_collectives)) {
    return call_on_communicator<kIndex>(self.ptr(), values, positional_count, keywords);
  }
  set_python_error(
      {ErrorKind::Runtime, hccl::Result::Unavail,
       concat(kSignatures[kIndex].method_name,
              ": there is no default communicator. Call pyhccl_aiv.init() first, or use pyhccl_aiv.spawn")});
  return nullptr;
}

// The table ends with a zeroed entry, and lives as long as the process.
template <size_t... kIndex>
PyMethodDef* create_method_table(bool uses_default, std::index_sequence<kIndex...>) {
  return new PyMethodDef[sizeof...(kIndex) + 1]{
      {kSignatures[kIndex].method_name,
       reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(
           uses_default ? call_on_default<kIndex> : call_on_communicator<kIndex>)),
       METH_FASTCALL | METH_KEYWORDS, kSignatures[kIndex].doc}...};
}

int initialize_collectives(PyObject* self, PyObject* values, PyObject*) {
  auto& collectives = *reinterpret_cast<Collectives*>(self);
  PyObject* owner;
  int is_flat = 0;
  if (collectives.core || !PyArg_ParseTuple(values, "O|p", &owner, &is_flat) ||
      !py::isinstance<Core>(owner)) {
    PyErr_SetString(PyExc_TypeError, kNotConstructible);
    return -1;
  }
  collectives.core = py::handle(owner).cast<Core*>();
  collectives.owner = Py_NewRef(owner);
  collectives.is_flat = is_flat;
  return 0;
}

void destroy_collectives(PyObject* self) {
  Py_XDECREF(reinterpret_cast<Collectives*>(self)->owner);
  free_instance(self);
}

}  // namespace

void bind_collectives(py::module_ module) {
  constexpr auto kIndices = std::make_index_sequence<std::size(kSignatures)>();
  intern_parameter_names();
  if (PyModule_AddFunctions(module.ptr(), create_method_table(true, kIndices)) != 0)
    throw py::error_already_set();
  collectives_type = add_type(module, "pyhccl_aiv.Collectives", sizeof(Collectives), Py_TPFLAGS_BASETYPE,
                              {{Py_tp_methods, create_method_table(false, kIndices)},
                               {Py_tp_init, reinterpret_cast<void*>(initialize_collectives)},
                               {Py_tp_dealloc, reinterpret_cast<void*>(destroy_collectives)}});
  bind_work(module);

  module.def("set_default", [](py::handle communicator) {
    if (!communicator.is_none() && !PyObject_TypeCheck(communicator.ptr(), collectives_type)) {
      throw_bad_type("the default must be a Communicator or None");
    }
    Py_XSETREF(default_collectives, communicator.is_none() ? nullptr : communicator.inc_ref().ptr());
  });
  module.def("get_default", [] {
    return py::reinterpret_borrow<py::object>(default_collectives ? default_collectives : Py_None);
  });
  module.def("observe_calls",
             [](py::function observer) { Py_XSETREF(call_observer, observer.release().ptr()); });
}

}  // namespace aiv::bindings
