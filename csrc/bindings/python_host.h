#pragma once

#include <unistd.h>

#include "bindings/bindings.h"
#include "runtime/aten.h"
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

struct ReleasedGil {
  PyThreadState* const thread = PyEval_SaveThread();
  ~ReleasedGil() { take_gil(thread); }
};

// Lets go of the GIL for as long as it lives, except while it calls Python.
// A handler is a Python callable: a check's raises its error, and a call's fills its results. One whose `direct`
// is a DirectCall is called only if that fails, and is told at the end how often it did not.
class PythonHost : public runtime::Host {
 public:
  explicit PythonHost(py::handle handlers) : handlers_(handlers), thread_(PyEval_SaveThread()) {}
  ~PythonHost() override {
    take_gil(thread_);
    for (size_t handler = 0; handler < calls_.size(); ++handler) {
      if (calls_[handler].direct_count == 0) continue;
      try {
        handlers_[py::int_(handler)].attr("count")(calls_[handler].direct_count);
      } catch (py::error_already_set& error) {
        error.discard_as_unraisable("counting fallbacks");
      }
    }
  }

  void check_interrupts() override {
    const HeldGil gil(thread_);
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

  void report_failed_check(int64_t handler, int64_t detail) override {
    const HeldGil gil(thread_);
    handlers_[py::int_(handler)](detail);
  }

  void call(int64_t handler, std::span<void* const> buffers) override {
    Calls& calls = calls_of(handler);
    if (calls.direct && runtime::try_direct_call(*calls.direct, buffers)) {
      ++calls.direct_count;
      return;
    }
    calls.direct = nullptr;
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

  struct Calls {
    bool is_known = false;
    const runtime::DirectCall* direct = nullptr;
    int64_t direct_count = 0;
  };

  Calls& calls_of(size_t handler) {
    if (calls_.size() <= handler) calls_.resize(handler + 1);
    Calls& calls = calls_[handler];
    if (calls.is_known) return calls;
    const HeldGil gil(thread_);
    return calls = {true, py::getattr(handlers_[py::int_(handler)], "direct", py::none()).cast<runtime::DirectCall*>()};
  }

  py::handle handlers_;
  std::vector<Calls> calls_;
  PyThreadState* thread_;
};

}  // namespace tx::bindings
