#pragma once

#include "host_kernels/kernel_id.h"
#include "mock_acl/kernel_abi.h"

namespace aiv::kernels {

// The body of every host kernel, and the only symbol that the shared library exports.
extern "C" [[gnu::visibility("default")]] mock::Step pyhccl_aiv_run_host_kernel(
    const KernelId& kernel, mock::KernelCall& call) noexcept;

}  // namespace aiv::kernels
