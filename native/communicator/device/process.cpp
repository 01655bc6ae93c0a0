#include "communicator/device/process.h"

#include <pthread.h>

namespace aiv {

std::atomic<uint32_t> fork_generation = 0;

[[maybe_unused]] static const int kRegistered = pthread_atfork(nullptr, nullptr, [] { ++fork_generation; });

}  // namespace aiv
