#include "bindings/bindings.h"
#include "runtime/aten.h"
#include "runtime/invocation.h"

namespace tx::bindings {
namespace {

// A handler is a Python callable: a check's raises its error, and a call's fills its results.
class PythonHost : public runtime::Host {
 public:
  explicit PythonHost(py::handle handlers) : handlers_(handlers) {}

  void check_interrupts() override {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

  void report_failed_check(int64_t handler, int64_t detail) override {
    const py::gil_scoped_acquire gil;
    handlers_[py::int_(handler)](detail);
  }

  void call(int64_t handler, std::span<void* const> buffers) override {
    const py::gil_scoped_acquire gil;
    py::list addresses;
    for (void* buffer : buffers) addresses.append(reinterpret_cast<uintptr_t>(buffer));
    handlers_[py::int_(handler)](addresses);
  }

 private:
  py::handle handlers_;
};

}  // namespace

void bind_runtime(py::module_& module) {
  module.def("connect_aten", &runtime::connect_aten, "library_path"_a);

  py::class_<runtime::Invocation>(module, "Invocation")
      .def(py::init([](uintptr_t entry, int64_t arena_bytes, const Values& parameters) {
             return std::make_unique<runtime::Invocation>(reinterpret_cast<runtime::Entry>(entry), arena_bytes,
                                                          parameters);
           }),
           "entry"_a, "arena_bytes"_a, "parameters"_a)
      .def(
          "run",
          [](const runtime::Invocation& invocation, const std::vector<uintptr_t>& addresses, const py::list& handlers) {
            PythonHost host(handlers);
            const py::gil_scoped_release released;
            invocation.run(addresses, host);
          },
          "addresses"_a, "handlers"_a);
}

}  // namespace tx::bindings
