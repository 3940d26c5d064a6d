#include <pybind11/functional.h>

#include "bindings/bindings.h"
#include "codegen/emit_program.h"
#include "ir/cut.h"
#include "ir/graphviz.h"
#include "ir/lowering_context.h"
#include "ir/printer.h"
#include "ir/resize.h"
#include "loop/printer.h"
#include "lower/pipeline.h"
#include "runtime/abi.h"
#include "stablehlo/export.h"
#include "stablehlo/interruptible_loops.h"
#include "stablehlo/syntax.h"
#include "transforms/passes.h"
#include "transforms/prove_bounds.h"

namespace tx::bindings {
namespace {

using TypePairs = std::vector<std::pair<int, Shape>>;

TypePairs to_pairs(const std::vector<Type>& types) {
  TypePairs pairs;
  for (const Type& type : types) pairs.emplace_back(static_cast<int>(type.dtype), type.shape);
  return pairs;
}

}  // namespace

void bind_lowering(py::module_& module) {
  py::native_enum<SpecialScalars>(module, "SpecialScalars", "enum.Enum")
      .value("unless_parameter", SpecialScalars::UnlessParameter)
      .value("inline", SpecialScalars::Inline)
      .value("device_data", SpecialScalars::DeviceData)
      .value("frozen", SpecialScalars::Frozen)
      .finalize();

  module.def("substitute", &substitute, "values"_a, "substitutions"_a);
  module.def("depend_on", &depend_on, "values"_a, "sources"_a);
  module.def("larger_than", &larger_than, "values"_a, "bytes"_a);

  py::class_<Target>(module, "Target")
      .def(py::init<int, int, bool, bool, bool>(), "vector_bytes"_a, "vector_registers"_a, "has_fma"_a, "has_avx512"_a,
           "saturates"_a = false)
      .def(
          "standalone",
          [](Target target, std::string attributes) {
            target.is_standalone = true;
            target.attributes = std::move(attributes);
            return target;
          },
          "attributes"_a)
      .def(
          "with_options",
          [](Target target, int64_t local_bytes, bool checks_memory, bool is_exact) {
            target.local_bytes = local_bytes;
            target.checks_memory = checks_memory;
            target.is_exact = is_exact;
            return target;
          },
          "local_bytes"_a, "checks_memory"_a, "is_exact"_a);

  py::class_<loop::Program>(module, "Program")
      .def_readonly("arena_bytes", &loop::Program::arena_bytes)
      .def("text", [](const loop::Program& program) { return loop::print(program); })
      .def("llvm_ir", &codegen::emit_program, "target"_a, "formulas"_a = Sizes{}, "symbol_count"_a = 0,
           py::call_guard<py::gil_scoped_release>());

  using runtime::Services;
  module.attr("SERVICE_OFFSETS") = std::map<std::string, size_t>{{"share", offsetof(Services, share)},
                                                                 {"poll", offsetof(Services, poll)},
                                                                 {"fail", offsetof(Services, fail)},
                                                                 {"order", offsetof(Services, order)},
                                                                 {"undo_rotation", offsetof(Services, undo_rotation)}};
  module.attr("SERVICES_BYTES") = sizeof(Services);
  module.attr("CYCLES_PER_THREAD") = cost::kCyclesPerThread;

  module.attr("POLL_HANDLER") = stablehlo::kPollHandler;
  using stablehlo::BackendModule;
  py::class_<BackendModule>(module, "XlaModule")
      .def_readonly("text", &BackendModule::text)
      .def_readonly("has_status", &BackendModule::has_status)
      .def_readonly("call_handlers", &BackendModule::call_handlers)
      .def_readonly("mesh", &BackendModule::mesh)
      .def_readonly("parameter_shardings", &BackendModule::parameter_shardings);
  py::class_<stablehlo::CountedWork>(module, "CountedWork")
      .def_readonly("work", &stablehlo::CountedWork::work)
      .def_readonly("factors", &stablehlo::CountedWork::factors);
  using stablehlo::BackendModules;
  py::class_<BackendModules>(module, "XlaModules")
      .def_readonly("usual", &BackendModules::usual)
      .def_readonly("for_long_runs", &BackendModules::for_long_runs)
      .def_readonly("counted", &BackendModules::counted);
  module.def("string_literal", [](const py::bytes& text) { return stablehlo::string_literal(text); }, "text"_a);
  module.def(
      "number_literal",
      [](double number) { return stablehlo::number_literal(bits_of(number, DType::Float64), DType::Float64); },
      "number"_a);

  py::class_<Computation>(module, "Computation")
      .def("text", [](const Computation& computation) { return print(computation); })
      .def("symbol_count", &symbol_count)
      .def("without_composites",
           [](const Computation& computation) { return resolve_composites(computation, "native"); })
      .def("specialised", &specialise, "values"_a)
      .def_readonly("written", &Computation::written)
      .def("output_types",
           [](const Computation& computation) {
             TypePairs types = to_pairs(types_of(computation.body.results));
             types.resize(computation.output_count());
             return types;
           })
      .def("check_lines",
           [](const Computation& computation) {
             std::map<int64_t, SourceLine> lines;
             for_each_node(computation.body, [&](const NodePtr& node) {
               if (node->op == Op::Check)
                 lines[node->as<attr::Effect>().handler] = node->location ? *node->location : SourceLine{};
             });
             return lines;
           })
      .def("dot", &to_dot)
      .def("outline", &outline)
      .def(
          "for_xla",
          [](const Computation& computation, std::string callback_target, std::string precision, bool is_for_cpu,
             bool is_exact, bool keeps_shardings, std::string mesh,
             std::vector<std::pair<int64_t, std::string>> parameter_shardings) {
            return stablehlo::export_for_backend(computation, {callback_target, precision, is_for_cpu, is_exact,
                                                               keeps_shardings, mesh, parameter_shardings});
          },
          "callback_target"_a, "precision"_a, "is_for_cpu"_a, "is_exact"_a, "keeps_shardings"_a, "mesh"_a,
          "parameter_shardings"_a, py::call_guard<py::gil_scoped_release>())
      .def(
          "stablehlo",
          [](const Computation& computation, bool inline_composites, std::string precision,
             std::vector<std::string> names) {
            return stablehlo::export_text(computation, {inline_composites, precision, names});
          },
          "inline_composites"_a, "precision"_a, "names"_a, py::call_guard<py::gil_scoped_release>())
      .def("to_kernels", &compile_to_kernels, "target"_a, "log"_a.none(true), "policy"_a.none(true),
           py::call_guard<py::gil_scoped_release>());

  const auto line_in = [](Location loop::VaryingBuffer::* member) {
    return [member](const loop::VaryingBuffer& buffer) { return buffer.*member ? *(buffer.*member) : SourceLine{}; };
  };
  py::class_<loop::VaryingBuffer>(module, "VaryingBuffer")
      .def_readonly("text", &loop::VaryingBuffer::text)
      .def_property_readonly("made", line_in(&loop::VaryingBuffer::made))
      .def_property_readonly("sliced", line_in(&loop::VaryingBuffer::sliced));

  py::class_<Facts>(module, "Facts").def(py::init<>()).def_property_readonly("key", [](const Facts& facts) {
    return py::bytes(facts.key);
  });

  py::class_<LoweringContext>(module, "LoweringContext")
      .def(py::init([](SpecialScalars policy, Values outputs, const std::vector<Effect>& effects, Values inputs,
                       std::vector<std::pair<Value, Value>> writes, Values last_inputs) {
             return LoweringContext(policy, {outputs, nodes_of(effects), inputs, writes, last_inputs});
           }),
           "policy"_a, "outputs"_a, "effects"_a, "inputs"_a, "writes"_a, "last_inputs"_a)
      .def("structure", [](const LoweringContext& context) { return py::bytes(context.structure()); })
      .def("constants", &LoweringContext::constants)
      .def("keep_constant_only", &LoweringContext::keep_constant_only, "earlier"_a)
      .def("parameters", &LoweringContext::parameters)
      .def("leaves", &LoweringContext::leaves)
      .def("handlers",
           [](const LoweringContext& context) {
             std::vector<py::object> handlers;
             for (const Payload& handler : context.handlers()) handlers.push_back(from_payload(handler));
             return handlers;
           })
      .def("prove_bounds", [](const LoweringContext& context) { return prove_bounds(context.recorded()); })
      .def("computation", &LoweringContext::computation, "name"_a, "facts"_a = Facts{})
      .def("loop_signatures", [](const LoweringContext& context) {
        std::vector<std::tuple<TypePairs, TypePairs, TypePairs>> signatures;
        for (const auto& [cond_inputs, body_inputs, body_outputs] : context.loop_signatures()) {
          signatures.emplace_back(to_pairs(cond_inputs), to_pairs(body_inputs), to_pairs(body_outputs));
        }
        return signatures;
      });
}

}  // namespace tx::bindings
