// Releases a workspace in the order that an NPU needs: all importers close, then the owner closes and frees.
#include <utility>

#include "communicator/device/context.h"
#include "communicator/device/release_resource.h"
#include "communicator/device/workspace.h"
#include "support/per_process.h"

namespace aiv {
namespace {

// Workspaces that a peer still mapped when this rank closed.
struct DeferredFree {
  std::mutex mutex;
  std::vector<std::unique_ptr<Workspace>> workspaces;
};

}  // namespace

// Ranks on other hosts cannot report that they have unmapped, so their peers keep the buffers until exit.
bool Workspace::is_unmapped_everywhere() const {
  if (kernel_end_) return false;
  if (export_key_.empty()) return true;
  for (uint32_t index = 0; index < control_block_->slot_count(); ++index) {
    if (!control_block_->get_slot(index).imports_closed && !control_block_->has_exited(index)) return false;
  }
  return !spans_hosts_;
}

// Does nothing while a kernel may still access the imports.
void Workspace::close_imports(std::string& error) {
  if (kernel_end_ && kernel_end_->is_pending()) return;
  kernel_end_.reset();
  for (const std::string& key : std::exchange(imported_keys_, {})) {
    AIV_RELEASE(error, device_.acl, aclrtIpcMemClose, key.c_str());
  }
  control_block_->get_slot(control_block_->local_index()).imports_closed = true;
}

void Workspace::free(std::string& error) {
  const Acl& acl = device_.acl;
  const ContextScope scope(acl, device_.context);
  if (!export_key_.empty()) AIV_RELEASE(error, acl, aclrtIpcMemClose, export_key_.c_str());
  if (memory_) AIV_RELEASE(error, acl, aclrtFree, memory_);
}

void Workspace::release(std::unique_ptr<Workspace> workspace, Clock::duration timeout,
                        void (*check_signals)()) {
  std::string error;
  workspace->close_imports(error);
  if (workspace->spans_hosts_ || workspace->kernel_end_) timeout = {};

  std::exception_ptr interruption;
  try {
    const Clock::time_point deadline = Clock::now() + timeout;
    for (Backoff backoff; !workspace->is_unmapped_everywhere() && Clock::now() < deadline;) {
      if (backoff.pause()) check_signals();
    }
  } catch (...) {
    interruption = std::current_exception();
  }

  {
    DeferredFree& deferred = per_process<DeferredFree>();
    const std::lock_guard lock(deferred.mutex);
    deferred.workspaces.push_back(std::move(workspace));
  }
  if (interruption) std::rethrow_exception(interruption);
  free_deferred(std::move(error));
}

void Workspace::free_deferred(std::string error) {
  DeferredFree& deferred = per_process<DeferredFree>();
  const std::lock_guard lock(deferred.mutex);
  for (auto entry = deferred.workspaces.begin(); entry != deferred.workspaces.end();) {
    if (Workspace& workspace = **entry; workspace.kernel_end_) {
      const ContextScope scope(workspace.device_.acl, workspace.device_.context);
      workspace.close_imports(error);
    }
    if ((*entry)->is_unmapped_everywhere()) {
      (*entry)->free(error);
      entry = deferred.workspaces.erase(entry);
    } else {
      ++entry;
    }
  }
  if (!error.empty()) throw_runtime(hccl::Result::Runtime, error);
}

}  // namespace aiv
