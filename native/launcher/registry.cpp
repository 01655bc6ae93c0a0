#include "launcher/registry.h"

#include <utility>

#include "launcher/binary_file.h"
#include "launcher/observer.h"
#include "support/backoff.h"

namespace aiv {
namespace {

// Calls `visit(kernel, is_first_in_binary)` for each kernel of the release. A binary's kernels are adjacent.
template <typename Visit>
void for_each_kernel(const Release& release, Visit visit) {
  std::string_view previous_binary;
  for (const Kernel& kernel : kKernels) {
    if (!release.has_kernel(kernel)) continue;
    const std::string_view binary = release.get_binary(kernel);
    visit(kernel, std::exchange(previous_binary, binary) != binary);
  }
}

}  // namespace

const Release& Registry::get_release() {
  if (const Release* release = release_.load()) return *release;
  const ReleaseDetector detect = release_detector.load();
  if (!detect) throw_runtime(hccl::Result::Internal, "no release detector is set for the install at ", home_);
  const Release& release = detect(home_);
  const Release* previous = nullptr;
  return release_.compare_exchange_strong(previous, &release) ? release : *previous;
}

void Registry::register_all() {
  if (is_registered()) return;
  const Release& release = get_release();
  if (const Observer* observer = active_observer.load()) {
    for_each_kernel(release, [&](const Kernel& kernel, bool is_first_in_binary) {
      if (is_first_in_binary) observer->on_load(get_binary_path(home_, release.get_binary(kernel)));
    });
  }
  const std::lock_guard lock(mutex_);
  if (is_registered()) return;
  try {
    for_each_kernel(release, [&](const Kernel& kernel, bool is_first_in_binary) {
      if (is_first_in_binary) binaries_.push_back(load(release.get_binary(kernel)));
      slots_[get_index(kernel)].binary = binaries_.back();
      fetch(kernel, hccl::Result::Runtime);
    });
  } catch (const Error& error) {
    unload_all();
    throw_runtime(hccl::Result::Runtime, "cannot register the AIV kernels: ", error.what());
  }
  release_.store(&release);
  registered_.store(true);
}

void Registry::unregister_all() {
  const std::lock_guard lock(mutex_);
  registered_.store(false);
  for (Backoff backoff; leases_.load() != 0;) backoff.pause();
  if (const std::string failure = unload_all(); !failure.empty())
    throw_runtime(hccl::Result::Runtime, failure);
}

Registry::Binary Registry::load(const char* name) const {
  const std::string path = resolve_path(get_binary_path(home_, name));
  aclrtBinaryLoadOption lazy{ACL_RT_BINARY_LOAD_OPT_LAZY_LOAD, {.isLazyLoad = 1}};
  aclrtBinaryLoadOptions options{&lazy, 1};
  aclrtBinHandle handle = nullptr;
  if (const aclError code = acl_.aclrtBinaryLoadFromFile(path.c_str(), &options, &handle)) {
    throw_runtime(hccl::Result::Runtime, "loading ", path, ": ",
                  acl_.describe_failure(code, "aclrtBinaryLoadFromFile"));
  }
  return {name, handle};
}

aclrtFuncHandle Registry::fetch(const Kernel& kernel, hccl::Result code_on_failure) {
  Slot& slot = slots_[get_index(kernel)];
  aclrtFuncHandle function = nullptr;
  if (const aclError code = acl_.aclrtBinaryGetFunction(slot.binary.handle, kernel.name, &function)) {
    throw_runtime(code_on_failure, "fetching ", kernel.name, " from ",
                  get_binary_path(home_, slot.binary.name), ": ",
                  acl_.describe_failure(code, "aclrtBinaryGetFunction"));
  }
  slot.function.store(function, std::memory_order_release);
  return function;
}

// Returns the message of the first failure, if any.
std::string Registry::unload_all() {
  std::string first_failure;
  for (const Binary& binary : std::exchange(binaries_, {})) {
    if (const aclError code = acl_.aclrtBinaryUnLoad(binary.handle)) {
      const std::string failure = acl_.describe_failure(code, "aclrtBinaryUnLoad");
      if (first_failure.empty()) first_failure = concat("unloading ", binary.name, ": ", failure);
    }
  }
  for (Slot& slot : slots_) slot.function.store(nullptr);
  release_.store(nullptr);  // The files may be replaced before the next registration.
  return first_failure;
}

}  // namespace aiv
