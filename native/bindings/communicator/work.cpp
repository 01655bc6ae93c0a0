#include "bindings/communicator/work.h"

#include <algorithm>
#include <utility>

#include "bindings/communicator/rejection.h"

namespace aiv::bindings {

struct AsyncCall {
  AsyncCall(Communicator& communicator, Operation operation) : call(communicator, operation) {}

  PythonCall call;
  Task task{call};
};

namespace {

struct Work {
  PyObject ob_base;
  Collectives* collectives;  // A strong reference.
  std::shared_ptr<AsyncCall> pending;
};

PyTypeObject* work_type;

// The worker thread may hold the last reference.
void delete_with_gil(AsyncCall* call) {
  const PyGILState_STATE state = PyGILState_Ensure();
  delete call;
  PyGILState_Release(state);
}

py::object create_work(Collectives& collectives, const std::shared_ptr<AsyncCall>& pending) {
  Work* const work = PyObject_New(Work, work_type);
  py::object owned = take_reference(reinterpret_cast<PyObject*>(work));
  Py_INCREF(&collectives.ob_base);
  work->collectives = &collectives;
  new (&work->pending) std::shared_ptr<AsyncCall>(pending);
  return owned;
}

void destroy_work(PyObject* self) {
  auto& work = *reinterpret_cast<Work*>(self);
  work.pending.~shared_ptr();
  Py_DECREF(&work.collectives->ob_base);
  free_instance(self);
}

void wait_for_call(Core& core, AsyncCall& pending) {
  const aclrtStream stream = pending.call.get_current_npu_stream();
  {
    const ReleasedGil unlocked;
    core.communicator->wait(pending.task, stream);
  }
  pending.call.end_on_stream();
}

// Forgets the calls that have failed, and those that later operators need not be ordered after.
void prune_npu_calls(Core& core) {
  // Destroying a call can run Python code, so that happens once the list is consistent.
  std::vector<std::shared_ptr<AsyncCall>> previous = std::exchange(core.npu_calls, {});
  for (std::shared_ptr<AsyncCall>& pending : previous) {
    const bool is_finished = core.communicator->is_completed(pending->task) &&
                             (pending->task.error || !pending->call.needs_end_on_stream());
    if (!is_finished) core.npu_calls.push_back(std::move(pending));
  }
}

void prune_integer_calls(Core& core) {
  while (!core.integer_calls.empty()) {
    const std::shared_ptr<AsyncCall> oldest = core.integer_calls.front().lock();
    if (oldest && !core.communicator->is_completed(oldest->task)) return;
    core.integer_calls.pop_front();
  }
}

PyObject* wait_for_work(PyObject* self, PyObject*) {
  const auto& work = *reinterpret_cast<Work*>(self);
  Core& core = *work.collectives->core;
  return translate_exceptions([&] {
    return run_observed(core, "wait", [&](py::handle fields) {
      wait_for_call(core, *work.pending);
      if (work.pending->call.stream) std::erase(core.npu_calls, work.pending);
      if (fields) work.pending->call.describe(fields);
      return work.pending->call.get_result();
    });
  });
}

PyObject* is_work_completed(PyObject* self, PyObject*) {
  const auto& work = *reinterpret_cast<Work*>(self);
  return PyBool_FromLong(work.collectives->core->communicator->is_completed(work.pending->task));
}

constexpr char kWorkDoc[] = R"(The handle of a call made with `async_op=True`.

A background thread advances the call. Do not modify its input or access its output before it has completed.
The call keeps its arrays alive even if the handle is dropped.)";

constexpr char kWaitDoc[] = R"(wait($self, /)
--

Blocks until the call has completed. It may be called more than once.

For NPU tensors it may return once the kernel is queued, and makes the current stream wait for it.

Returns:
    The result of the collective.

Raises:
    HcclError: If the call failed.
    ValueError: If the receive counts were omitted, and `out` does not fit the exchanged counts.)";

constexpr char kIsCompletedDoc[] = R"(is_completed($self, /)
--

Returns whether the call has succeeded or failed, so that `wait` would not block.)";

}  // namespace

void wait_for_counts(Core& core, const Arguments& arguments) {
  prune_integer_calls(core);
  for (const Parameter parameter :
       {kSendCounts, kRecvCounts, kSendDispls, kRecvDispls, kCounts, kCountMatrix}) {
    const py::handle counts = arguments[parameter];
    if (!counts || (parameter != kCountMatrix && PyList_CheckExact(counts.ptr()))) continue;
    // The loop releases the GIL, so it iterates over a copy.
    for (const auto& entry : std::vector(core.integer_calls.begin(), core.integer_calls.end())) {
      const std::shared_ptr<AsyncCall> pending = entry.lock();
      if (pending &&
          call_python(callbacks.may_overlap, counts, pending->call.get_integer_output()).cast<bool>())
        wait_for_call(core, *pending);
    }
  }
}

// Staging copies run on the user's stream, which the call queue does not order. So a call that makes one, or
// follows a call that has one pending, first waits for the earlier calls that write NPU tensors.
void begin_npu_call(Core& core, PythonCall& call) {
  prune_npu_calls(core);
  const auto has_pending_copy = [](const auto& pending) { return pending->call.needs_end_on_stream(); };
  if (call.has_staged_npu_tensor() || std::ranges::any_of(core.npu_calls, has_pending_copy)) {
    for (const auto& pending : std::vector(core.npu_calls)) wait_for_call(core, *pending);
  }
  call.begin_on_stream();
}

void finish_npu_calls(Core& core) {
  if (core.communicator->is_inherited()) return;
  for (const auto& pending : std::exchange(core.npu_calls, {})) {
    if (core.communicator->is_completed(pending->task) && !pending->task.error) pending->call.end_on_stream();
  }
}

py::object start_async_call(Collectives& collectives, Operation operation, const Arguments& arguments,
                            uint64_t index, py::handle fields) {
  Communicator& communicator = *collectives.core->communicator;
  std::shared_ptr<AsyncCall> pending;
  py::object work;
  try {
    pending.reset(new AsyncCall(communicator, operation), delete_with_gil);
    if (communicator.is_capturing()) throw_unsupported("a graph cannot capture an asynchronous call");
    work = create_work(collectives, pending);
    pending->call.prepare(collectives, arguments, PythonCall::Mode::Async, index);
    if (fields) pending->call.describe(fields);
    if (pending->call.input.on_device) begin_npu_call(*collectives.core, pending->call);
  } catch (const std::exception&) {
    const Call unprepared(operation);
    reject_and_rethrow(communicator, pending ? pending->call : unprepared);
  }

  if (!communicator.try_submit({pending, &pending->task})) {
    {
      const ReleasedGil unlocked;
      communicator.run(pending->call);
    }
    pending->call.write_back();
    pending->call.end_on_stream();
    pending->task.done = true;
  } else if (pending->call.input.on_device) {
    collectives.core->npu_calls.push_back(pending);
  } else if (pending->call.get_integer_output()) {
    collectives.core->integer_calls.push_back(pending);
  }
  return work;
}

void bind_work(py::module_ module) {
  static PyMethodDef methods[] = {{"wait", wait_for_work, METH_NOARGS, kWaitDoc},
                                  {"is_completed", is_work_completed, METH_NOARGS, kIsCompletedDoc},
                                  {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, nullptr},
                                  {}};
  work_type = add_type(module, "pyhccl_aiv.Work", sizeof(Work), Py_TPFLAGS_DISALLOW_INSTANTIATION,
                       {{Py_tp_methods, methods},
                        {Py_tp_doc, const_cast<char*>(kWorkDoc)},
                        {Py_tp_dealloc, reinterpret_cast<void*>(destroy_work)}});
}

}  // namespace aiv::bindings
