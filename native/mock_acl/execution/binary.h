// Kernel files and the functions in them.
#pragma once

#include <map>

#include "mock_acl/base/handles.h"
#include "mock_acl/execution/context.h"
#include "mock_acl/execution/kernel_file.h"
#include "mock_acl/kernel_abi.h"

namespace aiv::mock {

struct Binary : HandleTarget {
  static constexpr char kName[] = "binary";

  std::string path;
  std::map<std::string, ParameterMetadata> kernels;
  void* library = nullptr;  // Opened for its first kernel, so that no code of a foreign library ever runs.
  std::map<std::string, aclrtFuncHandle> functions;
  std::array<std::atomic<aclrtContext>, kMaxDevices> registered_in{};  // By device.
};

struct Function : HandleTarget {
  static constexpr char kName[] = "function";

  Kernel kernel;
  const char* name;  // Outlives the function.
  const Binary* binary;
};

aclrtBinHandle load_binary(const char* path);
aclrtFuncHandle get_function(aclrtBinHandle binary, const char* name, const Context& context);

// Rejects a function whose file has no parameter metadata.
ParameterMetadata get_parameter_metadata(const void* function);

// A library stays open, since a kernel may be running in it, until a call at which no task is queued.
void unload_binary(aclrtBinHandle binary, bool (*has_queued_tasks)());

}  // namespace aiv::mock
