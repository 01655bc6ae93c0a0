// The last calls of each rank. They are in the control block, so that an error can show the state of every
// rank.
#pragma once

#include <vector>

#include "communicator/peers/control_block.h"

namespace aiv {

struct CallRecord {
  uint64_t number;
  Operation operation;
  Status status;
  const Element* element;
  uint64_t bytes;
  uint32_t launches;
  const char* kernel;  // Of the last launch.
};

class CallLog {
 public:
  explicit CallLog(RankSlot& slot) : slot_(slot), entry_(&slot.log[0]) {}

  uint64_t number() const { return entry_->number.load(kRelaxed); }
  Operation operation() const { return entry_->operation.load(kRelaxed); }

  void open(const Call& call) {
    const uint64_t next = number() + 1;
    entry_ = &slot_.log[next % RankSlot::kLogLength];
    entry_->number.store(next, kRelaxed);
    std::atomic_thread_fence(
        std::memory_order_release);  // A reader of the other members sees the new number.
    entry_->operation.store(call.operation, kRelaxed);
    entry_->status.store(Status::Running, kRelaxed);
    entry_->element.store(call.input.element, kRelaxed);
    entry_->bytes.store(call.input.bytes(), kRelaxed);
    entry_->launches.store(0, kRelaxed);
    entry_->kernel.store(nullptr, kRelaxed);
    slot_.call_count.store(next, std::memory_order_release);
  }

  void record_launch(const char* kernel) {
    entry_->launches.store(entry_->launches.load(kRelaxed) + 1, kRelaxed);
    entry_->kernel.store(kernel, kRelaxed);
  }

  void close(Status status) { entry_->status.store(status, kRelaxed); }

  // Oldest first. Safe while another thread makes calls.
  std::vector<CallRecord> get_history() const;

 private:
  static constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

  RankSlot& slot_;
  LogEntry* entry_;
};

// "all_reduce (call 118)", or "start-up".
std::string format_call(Operation operation, uint64_t number);

// "is in all_reduce (call 118)", "last finished barrier (call 117)" and so on.
std::string format_last_call(const RankSlot& slot);

}  // namespace aiv
