#include "bindings/bindings.h"
#include "bindings/python_host.h"
#include "runtime/aten.h"
#include "runtime/invocation.h"
#include "runtime/pacer.h"

namespace tx::bindings {
namespace {

runtime::Pacer::Clock::time_point moment(int64_t nanoseconds) {
  return runtime::Pacer::Clock::time_point(std::chrono::nanoseconds(nanoseconds));
}

}  // namespace

void bind_runtime(py::module_& module) {
  module.def("connect_aten", &runtime::connect_aten, "library_path"_a, "max_threads"_a);

  py::class_<runtime::Invocation>(module, "Invocation")
      .def(py::init([](uintptr_t entry, int64_t arena_bytes, uintptr_t measure, const Values& parameters,
                       bool checks_memory) {
             return std::make_unique<runtime::Invocation>(reinterpret_cast<runtime::Entry>(entry), arena_bytes,
                                                          reinterpret_cast<runtime::ArenaBytes>(measure), parameters,
                                                          checks_memory);
           }),
           "entry"_a, "arena_bytes"_a, "measure"_a, "parameters"_a, "checks_memory"_a)
      .def(
          "run",
          [](const runtime::Invocation& invocation, const std::vector<uintptr_t>& addresses, const py::list& handlers,
             const Ints& symbols) {
            PythonHost host(handlers);
            invocation.run(addresses, symbols, host);
          },
          "addresses"_a, "handlers"_a, "symbols"_a = Ints{});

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
