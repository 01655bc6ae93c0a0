// Queries of the operating system.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace aiv::mock {

uint64_t system_page_bytes();

// The machine's memory, or the limit of this process's control group if that is lower.
uint64_t read_memory_limit_bytes();

// RLIMIT_AS, or UINT64_MAX if there is none.
uint64_t get_address_space_limit();

// The end of a message on a failed mapping, which names the likely limit.
std::string describe_mapping_limit();

// Whether the process could read, or write, all of the range without a signal. Never true of more than
// the machine's memory.
bool is_accessible(uint64_t address, uint64_t bytes, bool writable);

// Rejects an array whose stated length extends into unmapped memory.
void require_readable(const void* array, uint64_t count, uint64_t element_bytes, const char* name);

// When a process started, in clock ticks since boot; 0 if there is none with that pid.
uint64_t read_process_start_time(int32_t pid);

// Starts a detached thread that blocks all signals, so that the program's own threads receive them.
// Returns false on failure.
bool start_background_thread(std::function<void()> run);

uint64_t generate_random_word();

// Whether an environment variable is set to other than "", 0, false, no or off.
bool is_enabled(const char* variable);

std::string format_system_error(int error_number);

}  // namespace aiv::mock
