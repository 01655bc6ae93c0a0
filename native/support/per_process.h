#pragma once

#include <pthread.h>

namespace aiv {

// Returns this process's instance of T. A forked child gets a new one, as the parent's holds handles that are
// invalid in the child and perhaps a locked mutex. None is destroyed: a thread may use it during exit.
template <typename T>
T& per_process() {
  static T* instance = (pthread_atfork(nullptr, nullptr, [] { instance = new T; }), new T);
  return *instance;
}

}  // namespace aiv
