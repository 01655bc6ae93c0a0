// Registers the AIV kernels with one runtime and launches them.
#pragma once

#include <span>
#include <string>

#include "launcher/acl.h"
#include "launcher/arguments.h"
#include "launcher/packed_arguments.h"
#include "launcher/planner.h"
#include "launcher/registry.h"

namespace aiv {

struct Submission {
  aclrtStream stream;
  int32_t timeout_seconds;          // As a communicator's config gives it; 0 is the maximum.
  const std::string& communicator;  // Its name, for the op-info cache and the profiler.
};

// A launch calls the active observer, which may take Python's GIL: hold no lock that a thread with the GIL
// waits for. Its tag is consumed even if it throws, since the kernel may be queued by then.
//
// Before a launch with tag 1 whose kernel does not clear the flags, it queues the release's sync sequence. So
// on every release, tag 1 starts with a barrier across the ranks and with cleared flags.
class Launcher {
 public:
  // The launcher for the install at `home`. There is one per install, and it lives as long as the process.
  static Launcher& get_instance(const std::string& home);

  // Whether the launcher of any install has this kernel registered.
  static bool is_registered_anywhere(const Kernel& kernel);

  const Acl& acl() const { return acl_; }

  // Throws if the install's release is not supported. It may take the GIL.
  const Release& get_release() { return registry_.get_release(); }

  // Does nothing if they are registered already. Needs a current context.
  void register_kernels() { registry_.register_all(); }
  void unregister_kernels() { registry_.unregister_all(); }

  // Packs the arguments and queues the kernel. `topology.release` must be the install's.
  void launch(const Topology& topology, const Collective& collective, const Plan& plan,
              const Resources& resources, const Submission& submission);

  // Queues the kernel with a struct that the caller has packed. Every member is passed on unchanged.
  // `requested_blocks` is needed only if the struct has no numBlocks.
  void launch_packed(const Kernel& kernel, std::span<std::byte> args,
                     std::optional<uint32_t> requested_blocks, const Submission& submission);

  // The timeout that a launch gets for `timeout_seconds`. Needs a current context.
  uint32_t timeout_us(int32_t timeout_seconds) const;

 private:
  explicit Launcher(const std::string& home) : acl_(home), registry_(acl_, home) {}

  struct AclStatus {
    aclError code = ACL_SUCCESS;
    const char* function = nullptr;
  };

  void clear_flags(const Release& release, const LaunchFields& collective, uint32_t num_blocks,
                   const Submission& submission);
  void submit(const Kernel& kernel, const Release& release, uint32_t num_blocks, std::span<std::byte> args,
              const Submission& submission);
  void queue(const Kernel& kernel, uint32_t num_blocks, std::span<std::byte> args, aclrtStream stream,
             uint32_t timeout);
  AclStatus cache_op_info(const Submission& submission) const;

  const Acl acl_;
  Registry registry_;
};

}  // namespace aiv
