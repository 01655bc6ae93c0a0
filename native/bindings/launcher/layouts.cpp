// Exports the offset and type of each member of the argument structs.
#include <type_traits>

#include "bindings/launcher/bind.h"
#include "hccl/aiv_args_8_5.h"

namespace aiv::bindings {
namespace {

void add_member(py::list& members, const char* name, size_t offset, size_t entry_bytes, bool is_signed,
                size_t entry_count) {
  members.append(py::make_tuple(name, offset, entry_bytes, is_signed, entry_count));
}

// Lists each of HCCL's members that `Args` has.
template <typename Args>
void add_members(py::list& members) {
#define AIV_MEMBER(name)                                                                     \
  if constexpr (requires { &Args::name; }) {                                                 \
    using Entry = std::remove_extent_t<decltype(Args::name)>;                                \
    add_member(members, #name, offsetof(Args, name), sizeof(Entry), std::is_signed_v<Entry>, \
               std::extent_v<decltype(Args::name)>);                                         \
  }
  // clang-format off
  AIV_MEMBER(buffersIn) AIV_MEMBER(buffersOut) AIV_MEMBER(input) AIV_MEMBER(output) AIV_MEMBER(rank)
  AIV_MEMBER(rankSize) AIV_MEMBER(len) AIV_MEMBER(dataType) AIV_MEMBER(reduceOp) AIV_MEMBER(root)
  AIV_MEMBER(tag) AIV_MEMBER(numBlocks) AIV_MEMBER(isOpBase) AIV_MEMBER(bufferSize) AIV_MEMBER(step)
  AIV_MEMBER(aivRdmaStep) AIV_MEMBER(useAivRdmaSmall) AIV_MEMBER(serverNum) AIV_MEMBER(devType)
  AIV_MEMBER(headCounterAddr) AIV_MEMBER(tailCounterAddr) AIV_MEMBER(addOneAddr) AIV_MEMBER(counterMemSize)
  AIV_MEMBER(isEnableCounter) AIV_MEMBER(deterministic) AIV_MEMBER(rmaInfo) AIV_MEMBER(sendCountMatrix)
  AIV_MEMBER(sendCounts) AIV_MEMBER(sendDispls) AIV_MEMBER(recvCounts) AIV_MEMBER(recvDispls)
  AIV_MEMBER(maxCount)
  if constexpr (requires { &Args::base; }) add_members<decltype(Args::base)>(members);
  // clang-format on
#undef AIV_MEMBER
}

template <typename Args>
py::tuple describe_struct(const char* name) {
  py::list members;
  add_members<Args>(members);
  return py::make_tuple(name, sizeof(Args), members);
}

template <typename Structs>
py::tuple describe_structs() {
  return py::make_tuple(  // In the order of ArgsStruct.
      describe_struct<typename Structs::Plain>("AivKernelArgs"),
      describe_struct<typename Structs::Extra>("AivExtraKernelArgs"),
      describe_struct<typename Structs::ExtraV2>("AivExtraKernelArgsV2"),
      describe_struct<typename Structs::V3>("AivKernelArgsV3"));
}

}  // namespace

void bind_layouts(py::module_& module) {
  module.def("get_layouts", [] {  // In the order of ArgsVersion.
    return py::make_tuple(describe_structs<hccl::v8_5::Structs>(), describe_structs<hccl::Structs>());
  });
}

}  // namespace aiv::bindings
