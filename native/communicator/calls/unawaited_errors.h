// The errors of asynchronous calls that no function has raised. The program may have used the undefined
// output of such a call, so each is printed, and any that remains at exit turns exit status 0 into 1.
#pragma once

#include <vector>

#include "support/error.h"

namespace aiv {

// A handle on one registered error. Destroying it prints the error, as no wait can raise it any more.
class UnawaitedError {
 public:
  UnawaitedError() = default;
  UnawaitedError(const UnawaitedError&) = delete;
  UnawaitedError& operator=(const UnawaitedError&) = delete;
  ~UnawaitedError() {
    if (id_ != 0) print();
  }

  // Registers `error`, and returns its id, which is never 0.
  uint64_t record(const Error& error);
  uint64_t id() const { return id_; }

 private:
  void print() const;

  uint64_t id_ = 0;
};

// Unregisters an error that has been raised. An unknown id is ignored.
void mark_error_raised(uint64_t id);

// Unregisters and returns all errors, oldest first. The caller reports them, and sets the exit status.
std::vector<Error> take_unawaited_errors();

}  // namespace aiv
