// A rank that is missing from one communicator is often blocked in another. So a long wait is published in
// the process's slots of all its other communicators, whose timeout messages quote it.
#pragma once

#include "communicator/peers/control_block.h"

namespace aiv {

inline constexpr std::string_view kWorldName = "world";

class WaitStatus {
 public:
  WaitStatus(RankSlot& slot, std::string_view communicator_name, uint32_t rank);
  ~WaitStatus();
  WaitStatus(const WaitStatus&) = delete;
  WaitStatus& operator=(const WaitStatus&) = delete;

  // Repeat it while the wait lasts. After a failure it stays visible briefly, for peers that time out later.
  void publish(const std::string& description);
  void clear() {
    if (is_published_) publish({});
  }

  // Returns the description of a peer's wait in another communicator, or an empty string.
  static std::string read(const RankSlot& peer);

 private:
  RankSlot& slot_;
  bool is_published_ = false;
};

}  // namespace aiv
