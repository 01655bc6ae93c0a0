// Compiled once per kernel file of each release. CMakeLists.txt defines the macros that select its kernels.
#include <type_traits>

#include "hccl/aiv_kernels.h"
#include "host_kernels/run.h"

#define AIV_ENTRY_POINT(name, command, args_type, type)                                                  \
  extern "C" [[gnu::visibility("default")]] aiv::mock::Step name(aiv::mock::KernelCall* call) noexcept { \
    static constexpr aiv::kernels::KernelId kKernel{command, hccl::ArgsType::args_type, type,            \
                                                    aiv::kernels::AIV_RELEASE};                          \
    return aiv::kernels::pyhccl_aiv_run_host_kernel(kKernel, *call);                                     \
  }                                                                                                      \
  static_assert(std::is_same_v<decltype(&name), aiv::mock::Kernel>);

#define AIV_COLLECTIVE(op, stem, command, args_type, type, suffix) \
  AIV_ENTRY_POINT(aiv_##stem##_##suffix, hccl::Command::command, args_type, hccl::DataType::type)

#ifdef AIV_KERNEL_LIST
AIV_KERNEL_LIST(AIV_COLLECTIVE, AIV_COPYABLE_TYPES)
#endif

#ifdef AIV_SYNC
AIV_ENTRY_POINT(hccl_aiv_sync, hccl::kSyncCommand, Server, hccl::kSyncDataType)
#endif

#ifdef AIV_SYNC_CN
AIV_ENTRY_POINT(hccl_aiv_sync_cn, hccl::kSyncCommand, Simple, hccl::kSyncDataType)
#endif

#ifdef AIV_SYNC_RDMA
extern "C"
    [[gnu::visibility("default")]] aiv::mock::Step hccl_aiv_sync_rdma(aiv::mock::KernelCall* call) noexcept {
  call->services->fault(call, "the mock does not support the RDMA algorithms");
  return aiv::mock::Step::Faulted;
}
#endif
