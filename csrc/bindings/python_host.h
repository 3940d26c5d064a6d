#pragma once

#include <unistd.h>

#include "bindings/bindings.h"
#include "runtime/run.h"

namespace tx::bindings {

// Python ends a daemon thread that asks for the GIL at shutdown by unwinding its stack, which would abort the process
// at generated code. The thread sleeps instead.
inline void take_gil(PyThreadState* thread) noexcept {
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    for (;;) pause();
  }
}

// Lets go of the GIL for as long as it lives, except while it calls Python.
// A handler is a Python callable: a check's raises its error, and a call's fills its results.
class PythonHost : public runtime::Host {
 public:
  explicit PythonHost(py::handle handlers) : handlers_(handlers), thread_(PyEval_SaveThread()) {}
  ~PythonHost() override { take_gil(thread_); }

  void check_interrupts() override {
    const HeldGil gil(thread_);
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

  void report_failed_check(int64_t handler, int64_t detail) override {
    const HeldGil gil(thread_);
    handlers_[py::int_(handler)](detail);
  }

  void call(int64_t handler, std::span<void* const> buffers) override {
    const HeldGil gil(thread_);
    py::list addresses;
    for (void* buffer : buffers) addresses.append(reinterpret_cast<uintptr_t>(buffer));
    handlers_[py::int_(handler)](addresses);
  }

 private:
  struct HeldGil {
    explicit HeldGil(PyThreadState* thread) { take_gil(thread); }
    ~HeldGil() { PyEval_SaveThread(); }
  };

  py::handle handlers_;
  PyThreadState* thread_;
};

}  // namespace tx::bindings
