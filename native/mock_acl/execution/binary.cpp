#include "mock_acl/execution/binary.h"

#include <dlfcn.h>

#include <filesystem>
#include <set>

namespace aiv::mock {
namespace {

struct Loader {
  std::mutex mutex;
  std::set<std::string> names;
  std::vector<void*> unloaded;  // Libraries that stay open until no kernel can be running in them.
};

void open_library(Binary& binary) {
  read_kernels(binary.path);  // The file may have changed since it was loaded.
  binary.library = dlopen(binary.path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!binary.library) throw_acl_error(kBadValue, "cannot load a kernel file: ", dlerror());
}

}  // namespace

aclrtBinHandle load_binary(const char* path) {
  std::map<std::string, ParameterMetadata> kernels = read_kernels(path);
  const auto prepare = [&](Binary& binary) {
    binary.path = std::filesystem::absolute(path);
    binary.kernels = std::move(kernels);
  };
  return table<Binary>().create(prepare).handle;
}

aclrtFuncHandle get_function(aclrtBinHandle handle, const char* name, const Context& context) {
  Loader& loader = per_process<Loader>();
  const std::lock_guard lock(loader.mutex);
  Binary& binary = table<Binary>().at(handle);
  if (!binary.functions.contains(name)) {
    const bool listed = binary.kernels.contains(name);
    if (listed && !binary.library) open_library(binary);
    void* const symbol = listed ? dlsym(binary.library, name) : nullptr;
    if (!symbol) throw_acl_error(kBadValue, binary.path, " has no kernel named '", name, "'");
    const auto prepare = [&](Function& function) {
      function.kernel = reinterpret_cast<Kernel>(symbol);
      function.name = loader.names.emplace(name).first->c_str();
      function.binary = &binary;
    };
    binary.functions.emplace(name, table<Function>().create(prepare).handle);
  }
  binary.registered_in[context.device] = context.handle.load();
  return binary.functions[name];
}

ParameterMetadata get_parameter_metadata(const void* handle) {
  const std::lock_guard lock(per_process<Loader>().mutex);
  const Function& function = table<Function>().at(handle);
  const ParameterMetadata& metadata = function.binary->kernels.at(function.name);
  if (!metadata.count) throw_acl_error(kBadValue, "kernel ", function.name, " has no parameter metadata");
  return metadata;
}

void unload_binary(aclrtBinHandle handle, bool (*has_queued_tasks)()) {
  Loader& loader = per_process<Loader>();
  const std::lock_guard lock(loader.mutex);
  table<Binary>().at(handle);
  table<Binary>().destroy(handle, [&](Binary& binary) {
    for (const auto& [name, function] : binary.functions)
      table<Function>().destroy(function, [](Function&) {});
    binary.functions.clear();
    for (auto& context : binary.registered_in) context = nullptr;
    if (binary.library) loader.unloaded.push_back(std::exchange(binary.library, nullptr));
  });
  // A task queued from now on finds its function handle invalid and never starts.
  if (has_queued_tasks()) return;
  for (void* library : loader.unloaded) dlclose(library);
  loader.unloaded.clear();
}

}  // namespace aiv::mock
