#include "communicator/device/graph.h"

#include "communicator/device/context.h"
#include "communicator/device/process.h"

namespace aiv {

Graph::Graph(Device& device, aclmdlRI model, uint64_t id, std::vector<Pool::Lease> memory)
    : device_(device),
      model_(model),
      id_(id),
      fork_generation_(fork_generation),
      memory_(std::move(memory)) {}

Graph::~Graph() {
  if (fork_generation_ != fork_generation) return;
  try {
    const ContextScope scope(device_.acl, device_.context);
    device_.acl.aclmdlRIDestroy(model_);
  } catch (const Error&) {
    // Without its context the model cannot be destroyed, and a destructor cannot report that.
  }
}

}  // namespace aiv
