#include "communicator/peers/call_log.h"

namespace aiv {

std::vector<CallRecord> CallLog::get_history() const {
  std::vector<CallRecord> records;
  const uint64_t last = slot_.call_count.load(std::memory_order_acquire);
  for (uint64_t number = last - std::min(last, RankSlot::kLogLength) + 1; number <= last; ++number) {
    const LogEntry& entry = slot_.log[number % RankSlot::kLogLength];
    const CallRecord record{number,      entry.operation, entry.status, entry.element,
                            entry.bytes, entry.launches,  entry.kernel};
    if (entry.number == number) records.push_back(record);
  }
  return records;
}

std::string format_call(Operation operation, uint64_t number) {
  return number == 0 ? get_name(operation) : concat(get_name(operation), " (call ", number, ")");
}

std::string format_last_call(const RankSlot& slot) {
  if (slot.state == RankState::NotJoined) return "has not joined";
  const LogEntry& entry = slot.get_last_call();
  const Status status = entry.status;
  if (entry.number == 0 && status == Status::Done) return "has made no call";
  constexpr const char* kVerbs[] = {"is in ", "last finished ", "last rejected ", "failed in "};
  return kVerbs[static_cast<size_t>(status)] + format_call(entry.operation, entry.number);
}

}  // namespace aiv
