// The handles of one runtime's kernels. All kernels are registered, or none.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "launcher/acl.h"
#include "launcher/release.h"

namespace aiv {

class Registry {
 public:
  Registry(const Acl& acl, std::string home) : acl_(acl), home_(std::move(home)) {}

  // Detects it at first, and again after the kernels have been unloaded.
  const Release& get_release();

  void register_all();

  // Waits for the launches in progress, unloads every binary, and then reports the first failure.
  void unregister_all();

  bool is_registered() const { return registered_.load(); }
  bool is_registered(const Kernel& kernel) const {
    return is_registered() && slots_[get_index(kernel)].function.load() != nullptr;
  }

  // Keeps a kernel registered while it is being launched.
  class Lease {
   public:
    Lease(Registry& registry, const Kernel& kernel) : registry_(registry), kernel_(kernel) {
      // Both sides write and then read in one total order, so either this sees the kernels gone or
      // unregister_all sees this lease.
      registry_.leases_.fetch_add(1);
      if (!registry_.is_registered()) [[unlikely]] {
        registry_.leases_.fetch_sub(1);
        throw_runtime(hccl::Result::Runtime, "cannot launch ", kernel.name,
                      ": the kernels are not registered");
      }
    }
    ~Lease() { registry_.leases_.fetch_sub(1, std::memory_order_release); }
    Lease(const Lease&) = delete;

    aclrtFuncHandle function() const {
      return registry_.slots_[get_index(kernel_)].function.load(std::memory_order_acquire);
    }

    // Fetches the handle again and stores it. The runtime requires that once on each device.
    aclrtFuncHandle refetch() const { return registry_.fetch(kernel_, hccl::Result::NotFound); }

   private:
    Registry& registry_;
    const Kernel& kernel_;
  };

 private:
  struct Binary {
    const char* name;
    aclrtBinHandle handle;
  };
  struct Slot {
    Binary binary{};  // Shared by the kernels of one file.
    std::atomic<aclrtFuncHandle> function = nullptr;
  };

  Binary load(const char* name) const;
  aclrtFuncHandle fetch(const Kernel& kernel, hccl::Result code_on_failure);
  std::string unload_all();

  const Acl& acl_;
  const std::string home_;
  std::mutex mutex_;
  std::atomic<const Release*> release_ = nullptr;
  std::vector<Binary> binaries_;
  std::atomic<bool> registered_ = false;
  std::atomic<uint32_t> leases_ = 0;
  std::array<Slot, kKernelCount> slots_;
};

}  // namespace aiv
