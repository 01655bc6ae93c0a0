// Which bytes each round of each collective moves.
#pragma once

#include "host_kernels/exchange/round.h"

namespace aiv::kernels {

// Describes and posts the round with this index. Returns whether it is the collective's last.
bool post_round(const Invocation& launch, uint64_t index, Round& round);

}  // namespace aiv::kernels
