#include <unistd.h>

#include "bindings/bindings.h"
#include "runtime/aten.h"
#include "runtime/invocation.h"
#include "runtime/pacer.h"

namespace tx::bindings {
namespace {

// Python ends a daemon thread that asks for the GIL at shutdown by unwinding its stack, which would abort the process
// at generated code. The thread sleeps instead.
void take_gil(PyThreadState* thread) noexcept {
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

runtime::Pacer::Clock::time_point moment(int64_t nanoseconds) {
  return runtime::Pacer::Clock::time_point(std::chrono::nanoseconds(nanoseconds));
}

}  // namespace

void bind_runtime(py::module_& module) {
  module.def("connect_aten", &runtime::connect_aten, "library_path"_a, "max_threads"_a);

  py::class_<runtime::Invocation>(module, "Invocation")
      .def(py::init([](uintptr_t entry, int64_t arena_bytes, const Values& parameters, bool checks_memory) {
             return std::make_unique<runtime::Invocation>(reinterpret_cast<runtime::Entry>(entry), arena_bytes,
                                                          parameters, checks_memory);
           }),
           "entry"_a, "arena_bytes"_a, "parameters"_a, "checks_memory"_a)
      .def(
          "run",
          [](const runtime::Invocation& invocation, const std::vector<uintptr_t>& addresses, const py::list& handlers) {
            PythonHost host(handlers);
            invocation.run(addresses, host);
          },
          "addresses"_a, "handlers"_a);

  // For tests, which bring a clock of their own.
  using runtime::Pacer;
  py::class_<Pacer>(module, "Pacer")
      .def(py::init<>())
      .def_property_readonly("works_alone", &Pacer::works_alone)
      .def(
          "start_run", [](Pacer& pacer, int64_t now) { pacer.start_run(moment(now)); }, "nanoseconds"_a)
      .def(
          "end_lap", [](Pacer& pacer, int64_t now, int threads) { pacer.end_lap(moment(now), threads); },
          "nanoseconds"_a, "threads"_a);
}

}  // namespace tx::bindings
