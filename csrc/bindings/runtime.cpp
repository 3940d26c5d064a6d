#include <bit>

#include "bindings/bindings.h"
#include "bindings/python_host.h"
#include "runtime/aten.h"
#include "runtime/fft.h"
#include "runtime/invocation.h"
#include "runtime/pacer.h"
#include "runtime/view_kernels.h"

namespace tx::bindings {
namespace {

runtime::Pacer::Clock::time_point moment(int64_t nanoseconds) {
  return runtime::Pacer::Clock::time_point(std::chrono::nanoseconds(nanoseconds));
}

std::vector<runtime::DirectCall::Slot> slots_of(const std::vector<std::pair<int, Ints>>& types) {
  std::vector<runtime::DirectCall::Slot> slots;
  for (const auto& [dtype, shape] : types) slots.push_back({static_cast<DType>(dtype), shape, dense_strides(shape)});
  return slots;
}

void bind_direct_calls(py::module_& module) {
  using runtime::DirectArgument;
  using Kind = DirectArgument::Kind;
  using Items = std::vector<DirectArgument>;
  using Types = std::vector<std::pair<int, Ints>>;
  py::class_<DirectArgument>(module, "DirectArgument")
      .def_static(
          "integer", [](int64_t value) { return DirectArgument{Kind::Word, value}; }, "value"_a)
      .def_static(
          "real", [](double value) { return DirectArgument{Kind::Word, std::bit_cast<int64_t>(value)}; }, "value"_a)
      .def_static(
          "operand", [](int64_t value) { return DirectArgument{Kind::Operand, value}; }, "value"_a)
      .def_static(
          "text", [](std::string value) { return DirectArgument{Kind::Text, 0, std::move(value)}; }, "value"_a)
      .def_static(
          "list", [](Items items) { return DirectArgument{Kind::List, 0, "", std::move(items)}; }, "items"_a)
      .def_static(
          "optional", [](Items items) { return DirectArgument{Kind::Optional, 0, "", std::move(items)}; }, "items"_a);
  py::class_<runtime::DirectCall>(module, "DirectCall")
      .def(py::init([](std::string name, std::string overload, Items arguments, const Types& operands,
                       const Types& results) {
             return runtime::DirectCall{std::move(name), std::move(overload), std::move(arguments), slots_of(operands),
                                        slots_of(results)};
           }),
           "name"_a, "overload"_a, "arguments"_a, "operands"_a, "results"_a);
}

}  // namespace

void bind_runtime(py::module_& module) {
  module.def("connect_aten", &runtime::connect_aten, "library_path"_a, "max_threads"_a);
  module.def("register_view_kernels", &runtime::register_view_kernels);
  module.def("allow_planned_fft", &runtime::allow_planned_fft, "is_allowed"_a);
  bind_direct_calls(module);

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
