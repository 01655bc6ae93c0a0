// Binds a communicator's members other than the collectives.
#include <pybind11/stl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "bindings/communicator/borrowed_array.h"
#include "bindings/communicator/collectives.h"
#include "bindings/communicator/work.h"
#include "support/text.h"

namespace aiv::bindings {
namespace {

using namespace py::literals;
using WithoutGil = py::call_guard<ReleasedGil>;

// Python runs signal handlers only on the main thread.
void check_signals() {
  if (syscall(SYS_gettid) != getpid()) return;
  const py::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// A Python that was built against an old glibc has no os.memfd_create.
int create_memory_file(const std::string& name) {
  const int fd = memfd_create(name.c_str(), MFD_CLOEXEC);
  if (fd >= 0 && fchmod(fd, S_IRUSR | S_IWUSR) == 0) return fd;
  PyErr_SetFromErrno(PyExc_OSError);
  if (fd >= 0) close(fd);
  throw py::error_already_set();
}

// Python's handle on a ControlBlock. A communicator takes ownership, so that closing it closes the file.
struct ControlBlockHandle {
  std::shared_ptr<ControlBlock> control_block;
};

std::unique_ptr<Core> connect(ControlBlockHandle& handle, const std::string& home, int32_t device_index,
                              std::string name, uint32_t rank, uint32_t size,
                              std::vector<uint32_t> host_ranks, double timeout, uint64_t buffer_size,
                              bool deterministic, bool op_counters, py::object gather) {
  if (!handle.control_block || host_ranks.size() != handle.control_block->slot_count() ||
      host_ranks[handle.control_block->local_index()] != rank || size > hccl::kMaxSuperPodRanks ||
      std::ranges::max(host_ranks) >= size || (host_ranks.size() != size) == gather.is_none()) {
    throw_bad_value("control_block is in use, or its slots do not match host_ranks, rank=", rank,
                    " and size=", size);
  }
  GroupConfig config{name, rank, size, std::move(host_ranks), timeout, check_signals, {}};
  if (!gather.is_none()) {
    // Only the handshake gathers, so the function need not outlive this call.
    config.gather_across_hosts = [function = py::handle(gather)](const std::string& message) {
      const py::gil_scoped_acquire locked;
      return function(py::bytes(message)).cast<std::vector<std::string>>();
    };
  }
  std::unique_ptr<Communicator> communicator;
  {
    const ReleasedGil unlocked;
    communicator =
        std::make_unique<Communicator>(home, device_index, std::move(handle.control_block), std::move(config),
                                       Settings{buffer_size, deterministic, op_counters});
  }
  return std::unique_ptr<Core>(new Core{std::move(communicator), py::str(name)});
}

py::list get_history(const Core& core) {
  constexpr const char* kStatuses[] = {"running", "done", "refused", "failed"};
  py::list calls;
  for (const CallRecord& call : core.communicator->get_history()) {
    calls.append(
        py::make_tuple(call.number, get_name(call.operation), kStatuses[static_cast<size_t>(call.status)],
                       call.element ? call.element->name : nullptr, call.bytes, call.launches, call.kernel));
  }
  return calls;
}

py::object allocate_array(const Core& core, py::handle shape, py::handle dtype) {
  core.communicator->check_not_inherited();
  auto* const descr = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  if (!PyArray_DescrCheck(descr) || !PyArray_ISNBO(descr->byteorder) || PyDataType_HASSUBARRAY(descr)) {
    throw_bad_type("dtype must be a scalar or record type in native byte order, not ",
                   std::string(py::str(dtype)));
  }
  auto bytes = static_cast<ptrdiff_t>(get_dtype(descr).bytes);
  if (bytes == 0) throw_bad_type("dtype ", std::string(py::str(dtype)), " has an itemsize of 0");

  PyArray_Dims dimensions;
  if (!PyArray_IntpConverter(shape.ptr(), &dimensions)) throw py::error_already_set();
  const std::vector<ptrdiff_t> lengths(dimensions.ptr, dimensions.ptr + dimensions.len);
  PyDimMem_FREE(dimensions.ptr);
  for (const ptrdiff_t length : lengths) {
    if (length < 0) throw_bad_value("shape ", format_shape(lengths), " has a negative length");
    if (__builtin_mul_overflow(bytes, length, &bytes))
      throw_bad_value("an array of shape ", format_shape(lengths), " is past the limit of ", PTRDIFF_MAX,
                      " bytes");
  }
  return create_pooled_ndarray(core.communicator->device().host_pool, lengths, descr,
                               static_cast<uint64_t>(bytes));
}

void reject_call(Core& core, const std::string& name, const std::string& reason) {
  ++core.call_count;
  const Operation operation = find_operation(name);
  const Error error(ErrorKind::BadValue, hccl::Result::Para,
                    operation == Operation::Composite ? name + ": " + reason : reason);
  const ReleasedGil unlocked;
  core.communicator->reject(Call(operation), error);
}

std::shared_ptr<CapturedGraph> begin_capture(Core& core) {
  auto graph = std::make_shared<CapturedGraph>();
  {
    const ReleasedGil unlocked;
    core.communicator->begin_capture();
  }
  return core.capture = graph;
}

void end_capture(Core& core, bool keep) {
  const std::shared_ptr<CapturedGraph> captured = std::move(core.capture);
  std::unique_ptr<Graph> graph;
  {
    const ReleasedGil unlocked;
    graph = core.communicator->end_capture();
  }
  if (keep && captured) captured->finish(std::move(graph));
}

py::object replay_graph(Core& core, const CapturedGraph& graph) {
  return run_observed(core, "replay", [&](py::handle) -> py::object {
    ++core.call_count;
    graph.replay(*core.communicator);
    return py::none();
  });
}

void close_communicator(Core& core, bool at_exit) {
  {
    const ReleasedGil unlocked;
    core.communicator->close(at_exit);
  }
  finish_npu_calls(core);
}

constexpr char kTrimCacheDoc[] = R"(trim_cache()
--

Returns to the runtime the memory that is cached for reuse, and the buffers of closed communicators.

Returns:
    The number of bytes that the cache held.)";

}  // namespace

void bind_communicator(py::module_ module) {
  py::class_<ControlBlockHandle>(module, "ControlBlock")
      .def(py::init([](int fd, uint32_t index, uint32_t count) {
             return ControlBlockHandle{std::make_shared<ControlBlock>(fd, index, count)};
           }),
           "fd"_a, "index"_a, "count"_a)
      .def("close", [](ControlBlockHandle& handle) { handle.control_block.reset(); });
  py::class_<CapturedGraph, std::shared_ptr<CapturedGraph>>(module, "Graph");

  py::class_<Core>(module, "Core")
      .def(py::init(&connect), "control_block"_a, py::kw_only(), "home"_a, "device_index"_a, "name"_a,
           "rank"_a, "size"_a, "host_ranks"_a, "timeout"_a, "buffer_size"_a, "deterministic"_a,
           "op_counters"_a, "gather_across_hosts"_a)
      .def("get_topology",
           [](const Core& core) {
             const Topology& topology = core.communicator->topology();
             return std::tuple(topology.device == hccl::DeviceType::Ascend910B ? "910B" : "910_93",
                               topology.servers);
           })
      .def("get_state",
           [](const Core& core) {
             const Communicator::State state = core.communicator->get_state();
             return std::tuple(state.closed, state.broken, state.failure_origin);
           })
      .def("get_history", &get_history)
      .def("allocate_array", &allocate_array)
      .def("reject_call", &reject_call, "operation"_a, "reason"_a)
      .def("is_capturing", [](const Core& core) { return core.communicator->is_capturing(); })
      .def("begin_capture", &begin_capture)
      .def("end_capture", &end_capture, py::kw_only(), "keep"_a)
      .def("replay", &replay_graph)
      .def("set_timeout", [](const Core& core, double seconds) { core.communicator->set_timeout(seconds); })
      .def("abort", [](const Core& core, const std::string& reason) { core.communicator->abort(reason); })
      .def("close", &close_communicator);

  module.attr("HANDSHAKE_ROUNDS") = RankSlot::kHandshakeRounds;
  module.def("create_memory_file", &create_memory_file);
  module.def("view_dlpack", &view_dlpack);
  {
    py::options options;
    options.disable_function_signatures();
    module.def("trim_cache", &trim_cache, WithoutGil(), kTrimCacheDoc);
  }
  bind_callbacks(module);
  bind_collectives(module);
}

}  // namespace aiv::bindings
