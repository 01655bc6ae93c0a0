#include "communicator/peers/wait_status.h"

#include <mutex>
#include <vector>

#include "support/backoff.h"
#include "support/per_process.h"

namespace aiv {
namespace {

constexpr std::chrono::seconds kStatusLifetime{1};

struct LocalSlots {
  std::mutex mutex;
  std::vector<RankSlot*> slots;
  uint32_t world_rank = 0;  // As in RankSlot.
};

}  // namespace

WaitStatus::WaitStatus(RankSlot& slot, std::string_view communicator_name, uint32_t rank) : slot_(slot) {
  LocalSlots& local = per_process<LocalSlots>();
  const std::lock_guard lock(local.mutex);
  local.slots.push_back(&slot);
  if (communicator_name == kWorldName) local.world_rank = rank + 1;
  slot.world_rank = local.world_rank;
}

WaitStatus::~WaitStatus() {
  LocalSlots& local = per_process<LocalSlots>();
  const std::lock_guard lock(local.mutex);
  std::erase(local.slots, &slot_);
}

void WaitStatus::publish(const std::string& description) {
  is_published_ = !description.empty();
  const int64_t expiry = (Clock::now() + kStatusLifetime).time_since_epoch().count();
  LocalSlots& local = per_process<LocalSlots>();
  const std::lock_guard lock(local.mutex);
  for (RankSlot* const slot : local.slots) {
    if (slot == &slot_) continue;
    slot->blocked_in.set(description);
    slot->blocked_in_expiry = expiry;
  }
}

std::string WaitStatus::read(const RankSlot& peer) {
  return Clock::now().time_since_epoch().count() < peer.blocked_in_expiry ? peer.blocked_in.get() : "";
}

}  // namespace aiv
