#pragma once

#include <atomic>
#include <cstdint>

namespace aiv {

// Incremented in the child of every fork. An object created under another value belongs to an ancestor
// process.
extern std::atomic<uint32_t> fork_generation;

}  // namespace aiv
