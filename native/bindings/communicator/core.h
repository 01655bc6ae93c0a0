// A communicator as Python holds it, and what its entry points share.
#pragma once

#include <deque>

#include "bindings/communicator/callbacks.h"
#include "bindings/communicator/captured_graph.h"
#include "communicator/communicator.h"

namespace aiv::bindings {

struct AsyncCall;

// The GIL guards the members other than `communicator`.
struct Core {
  ~Core() {
    // An open communicator may be running a call, and an inherited one has a worker thread that does not
    // exist.
    if (communicator->is_inherited() || !communicator->get_state().closed)
      static_cast<void>(communicator.release());
  }

  std::unique_ptr<Communicator> communicator;
  py::str name;
  std::shared_ptr<CapturedGraph> capture = nullptr;         // The graph that is being captured.
  std::vector<std::shared_ptr<AsyncCall>> npu_calls = {};   // Asynchronous, on NPU tensors, not yet awaited.
  std::deque<std::weak_ptr<AsyncCall>> integer_calls = {};  // Asynchronous, and writing host integers.
  uint64_t call_count = 0;  // Unlike the sequence number, it includes the calls that are still queued.
};

// Runs `body`, which returns a py::object, for a function of the C API.
template <typename Body>
PyObject* translate_exceptions(Body body) {
  try {
    return body().release().ptr();
  } catch (const Error& error) {
    set_python_error(error);
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Null, or the function given to `observe_calls`.
inline PyObject* call_observer = nullptr;

[[gnu::cold]] inline py::object call_through_observer(const Core& core, const char* operation,
                                                      const std::function<py::object(py::handle)>& body) {
  const py::dict fields;
  const py::cpp_function perform(
      [&] { return take_reference(translate_exceptions([&] { return body(fields); })); });
  return call_python(py::reinterpret_borrow<py::object>(call_observer), core.name, operation, perform,
                     fields);
}

// Runs `body(fields)`. An observer makes the call itself, so that it sees its start and its end; `fields` is
// then a dict in which `body` describes the call, and otherwise null.
template <typename Body>
py::object run_observed(const Core& core, const char* operation, Body body) {
  if (call_observer) [[unlikely]]
    return call_through_observer(core, operation, body);
  return body(py::handle());
}

// Creates a heap type and adds it to `module`. Its metaclass is `type`, so it mixes with ABC and Protocol.
inline PyTypeObject* add_type(py::module_ module, const char* name, size_t bytes, unsigned flags,
                              std::vector<PyType_Slot> slots) {
  slots.push_back({});
  PyType_Spec spec{name, static_cast<int>(bytes), 0, static_cast<unsigned>(Py_TPFLAGS_DEFAULT | flags),
                   slots.data()};
  py::object type = take_reference(PyType_FromSpec(&spec));
  module.attr(type.attr("__name__")) = type;
  return reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

// The last step of the destructor of such a type's instance.
inline void free_instance(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

}  // namespace aiv::bindings
