// Forwards the launcher's events to Python, from any thread and with the GIL held or not.
#include "launcher/observer.h"

#include <pybind11/stl/filesystem.h>

#include <thread>

#include "bindings/launcher/bind.h"
#include "bindings/released_gil.h"
#include "support/backoff.h"

namespace aiv::bindings {
namespace {

constexpr std::chrono::seconds kExitTimeout{2};

// Python ends a thread that asks for the GIL while it shuts down, so from its exit handlers on only the
// exiting thread may call in. Both sides write and then read in one total order: either a caller sees that
// the exit has begun, or the exiting thread sees the caller and waits for it.
std::atomic<std::thread::id> exiting_thread;
std::atomic<int> callers{0};
thread_local bool is_calling = false;

class Caller {
 public:
  Caller() {
    is_calling = true;
    ++callers;
  }
  ~Caller() {
    --callers;
    is_calling = false;
  }

  bool may_enter() const {
    const std::thread::id exiting = exiting_thread.load();
    return exiting == std::thread::id{} || (exiting == std::this_thread::get_id() && Py_IsInitialized());
  }
};

// The kernel is queued by now, so a listener's failure is reported but does not fail the launch.
template <typename Call>
void call_listener(Call call) {
  if (is_calling) return;  // A listener is not called for its own launches.
  const Caller caller;
  if (!caller.may_enter()) return;
  const py::gil_scoped_acquire locked;
  const py::error_scope pending_error;
  try {
    call();
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) {
      PyErr_SetInterrupt();  // Ctrl-C is for the code that launched.
    } else {
      error.discard_as_unraisable("a launch's profiler or log handler");
    }
  }
}

// Set once, when Python imports the launcher. Never released, as a launch may follow the module's teardown.
py::handle load_callback, launch_callback;

void report_load(const std::string& binary_path) {
  call_listener([&] { load_callback(std::filesystem::path(binary_path)); });
}

void report_launch(const LaunchRecord& record) {
  call_listener([&] {
    launch_callback(record.kernel.name, record.release.name, to_bytes(record.args), record.timeout_us,
                    record.num_blocks, reinterpret_cast<uintptr_t>(record.stream),
                    py::bytes(record.communicator), record.begin_ns, record.end_ns);
  });
}

constexpr Observer kPythonObserver{report_load, report_launch};

// `logging` has no notification of a change of level, and asking it would cost every launch up to 0.1 us.
// So a change to any attribute of a watched object enables the observer, and the next event's callback
// disables it again if nothing listens. Both variables are protected by the GIL.
uint64_t watched_change_count = 0;
bool is_watching = false;

int handle_watched_change(PyDict_WatchEvent, PyObject*, PyObject*, PyObject*) {
  ++watched_change_count;
  active_observer.store(&kPythonObserver);
  return 0;
}

void register_observer(py::object on_load, py::object on_launch, const py::tuple& watched_objects) {
  load_callback = on_load.release();
  launch_callback = on_launch.release();
  const int watcher = PyDict_AddWatcher(handle_watched_change);
  is_watching = watcher >= 0;
  if (!is_watching) return PyErr_Clear();  // Python has only a few watchers. The observer then stays enabled.
  for (const py::handle object : watched_objects) {
    if (PyDict_Watch(watcher, object.attr("__dict__").ptr()) != 0) throw py::error_already_set();
  }
}

void update_observer(const py::object& has_listener) {
  const uint64_t change_count = watched_change_count;
  const bool enabled = has_listener().cast<bool>() || !is_watching || change_count != watched_change_count;
  ++watched_change_count;  // An update that began earlier on another thread must not overwrite this one.
  active_observer.store(enabled ? &kPythonObserver : nullptr);
}

void disable_other_threads() {
  exiting_thread.store(std::this_thread::get_id());
  const Clock::time_point deadline = Clock::now() + kExitTimeout;
  for (Backoff backoff; callers.load() != 0 && Clock::now() < deadline;) backoff.pause();
}

}  // namespace

void bind_observer(py::module_& module) {
  module.def("register_observer", &register_observer);
  module.def("update_observer", &update_observer);
  module.def("is_observer_enabled", [] { return active_observer.load() != nullptr; });
  module.def("disable_other_threads", &disable_other_threads, py::call_guard<ReleasedGil>());
}

}  // namespace aiv::bindings
