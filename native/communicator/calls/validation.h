// The rules that one rank can check alone, before it accesses any memory or publishes the call.
#pragma once

#include "communicator/types/call.h"

namespace aiv {

// Checks the input against the counts, and fills in the displacements and counts that follow from others.
void validate_input(Call& call, uint32_t rank, uint32_t ranks);

// Returns the row count of the result. The receive counts must be known.
uint64_t count_result_rows(Call& call, uint32_t rank, uint32_t ranks);

// Checks an output that the user passed.
void validate_output(const Call& call, uint64_t rows);

}  // namespace aiv
