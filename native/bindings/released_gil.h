// Lets the process exit while a daemon thread is inside the bindings.
//
// Before 3.14, Python terminates a thread that reacquires the GIL during shutdown by unwinding its stack, and
// unwinding out of a destructor or a catch block aborts the process. These park the thread instead, as 3.14
// does.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace aiv::bindings {

// Calls a function of Python's C API that may wait for the GIL. It is not inlined, so that its guard runs
// before the unwinding reaches a noexcept frame.
template <typename Function>
[[gnu::noinline]] void park_if_terminated(Function function) {
  struct Guard {
    bool unwound = true;
    ~Guard() {
      while (unwound) pause();
    }
  } guard;
  function();
  guard.unwound = false;
}

// Calls a Python function, which may release the GIL at any point.
template <typename... Arguments>
pybind11::object call_python(pybind11::handle function, Arguments&&... arguments) {
  const pybind11::tuple packed = pybind11::make_tuple(std::forward<Arguments>(arguments)...);
  PyObject* result = nullptr;
  park_if_terminated([&] { result = PyObject_CallObject(function.ptr(), packed.ptr()); });
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

// Calls a method that takes no arguments.
inline pybind11::object call_method(pybind11::handle object, const char* name) {
  return call_python(object.attr(name));
}

// Releases the GIL for a scope.
class ReleasedGil {
 public:
  ReleasedGil() : thread_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;

  ~ReleasedGil() {
    park_if_terminated([this] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* const thread_;
};

}  // namespace aiv::bindings
