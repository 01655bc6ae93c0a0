// Plans and packs a launch without queueing it.
#include "launcher/planner.h"

#include <pybind11/stl.h>

#include <vector>

#include "bindings/launcher/bind.h"
#include "launcher/arguments.h"

namespace aiv::bindings {
namespace {

using Entries = std::vector<uint64_t>;

template <typename Value>
Value read_attribute(const py::handle& record, const char* name) {
  if constexpr (std::is_enum_v<Value>) {
    return Value{record.attr(name).cast<uint32_t>()};
  } else {
    return record.attr(name).cast<Value>();
  }
}

// `call` and `addresses` are records of pyhccl_aiv._inspection. Without addresses, all are zero.
py::tuple plan_launch(const py::object& call, const py::object& addresses) {
  const Topology topology{read_attribute<hccl::DeviceType>(call, "device"),
                          read_attribute<uint32_t>(call, "rank"),
                          read_attribute<uint32_t>(call, "size"),
                          read_attribute<uint32_t>(call, "servers"),
                          read_attribute<uint32_t>(call, "cores"),
                          read_attribute<uint64_t>(call, "buffer_size"),
                          read_attribute<uint32_t>(call, "deterministic"),
                          read_attribute<bool>(call, "graph_mode"),
                          &require_release(read_attribute<std::string>(call, "release"))};
  const auto send_counts = read_attribute<Entries>(call, "send_counts"),
             send_displs = read_attribute<Entries>(call, "send_displs"),
             recv_counts = read_attribute<Entries>(call, "recv_counts"),
             recv_displs = read_attribute<Entries>(call, "recv_displs"),
             count_matrix = read_attribute<Entries>(call, "count_matrix");
  const Collective collective{read_attribute<hccl::Command>(call, "command"),
                              read_attribute<hccl::DataType>(call, "dtype"),
                              read_attribute<hccl::ReduceOp>(call, "reduce_op"),
                              read_attribute<uint32_t>(call, "root"),
                              read_attribute<uint64_t>(call, "count"),
                              send_counts,
                              send_displs,
                              recv_counts,
                              recv_displs,
                              count_matrix};
  Declined why;
  const std::optional<Plan> chosen = plan(topology, collective, &why);
  if (!chosen) throw Error(why.kind, why.code, why.reason);

  Entries data(topology.ranks), flags(topology.ranks);
  Resources resources{0, 0, data, flags, 0, {}, 1};
  if (!addresses.is_none()) {
    data = read_attribute<Entries>(addresses, "data");
    flags = read_attribute<Entries>(addresses, "flags");
    const auto [head, tail, add_one] = read_attribute<std::array<uint64_t, 3>>(addresses, "counters");
    resources = {read_attribute<uint64_t>(addresses, "input"),
                 read_attribute<uint64_t>(addresses, "output"),
                 data,
                 flags,
                 read_attribute<uint64_t>(addresses, "info"),
                 {head, tail, add_one},
                 read_attribute<int32_t>(addresses, "tag")};
  }
  return py::make_tuple(get_kernel_name(*chosen),
                        to_bytes(pack_arguments({topology, collective, *chosen, resources})),
                        chosen->num_blocks, static_cast<uint32_t>(chosen->data_buffer), chosen->deviation);
}

}  // namespace

void bind_planner(py::module_& module) {
  module.def("plan_launch", &plan_launch);
  module.def("parse_device_type",
             [](std::string_view soc_name) { return static_cast<uint32_t>(parse_device_type(soc_name)); });
}

}  // namespace aiv::bindings
