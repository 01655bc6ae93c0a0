// Turns a failure to read a call's arguments into a rejection that the peers see.
#pragma once

#include "bindings/module.h"
#include "bindings/released_gil.h"
#include "communicator/communicator.h"

namespace aiv::bindings {

// Returns the Error for a Python exception that reports an invalid argument or a lack of memory.
std::optional<Error> to_rejection(const py::error_already_set& error);

// Consumes the sequence number of `call`, and rethrows the current exception, with the rank and the call
// added where its type allows. It must be called in a catch block, with the GIL.
[[noreturn]] void reject_and_rethrow(Communicator& communicator, const Call& call);

}  // namespace aiv::bindings
