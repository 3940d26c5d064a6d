// What threads need of the operating system.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <functional>

#include "support/processor.h"

namespace tx::runtime {

// The cores that the calling thread may run on.
int usable_cores();

// It gets no signals, which are for the interpreter's threads. Throws std::system_error.
class DetachedThread {
 public:
  explicit DetachedThread(std::function<void()> work);
  // Lets it run on the calling thread's cores, except for the one that this is on now.
  void keep_off_this_core();

 private:
  pthread_t handle_;
  int avoided_ = -1;
};

// Lets the calling thread run on every core that OpenMP may use. Under OMP_PROC_BIND, OpenMP binds the main thread to
// one core, and a new thread would inherit that. `library` is the handle of a library that links OpenMP.
void unbind_from_openmp_place(void* library);

}  // namespace tx::runtime
