#include "bindings/bindings.h"
#include "transforms/accumulate.h"
#include "transforms/batch.h"
#include "transforms/replay.h"
#include "transforms/residuals.h"

namespace tx::bindings {
namespace {

void bind_batch(py::module_& module) {
  using batching::Batch;
  py::class_<Batch>(module, "Batch")
      .def(py::init<Size>(), "lanes"_a)
      .def("bind", &Batch::bind, "leaf"_a, "batched"_a)
      .def(
          "run",
          [](Batch& batch, Builder& builder, const Values& results, const std::vector<Effect>& effects,
             const gradient::Substitutions& successors) {
            return batch.run(builder, results, nodes_of(effects), successors);
          },
          "builder"_a, "results"_a, "effects"_a, "successors"_a)
      .def(
          "operand_for",
          [](const Batch& batch, const Value& value) {
            const batching::Operand operand = batch.operand_for(value);
            return std::pair{operand.value, operand.is_batched};
          },
          "value"_a)
      .def("sum", &Batch::sum, "builder"_a, "batched"_a);
}

}  // namespace

void bind_gradient(py::module_ module) {
  using namespace gradient;
  module.doc() = "What reverse loops and batches are made with.";
  bind_batch(module);
  py::native_enum<Effects>(module, "Effects", "enum.Enum")
      .value("ALL", Effects::All)
      .value("OUTERMOST", Effects::Outermost)
      .value("NONE", Effects::None)
      .finalize();
  module.def(
      "region_of",
      [](Values results, const std::vector<Effect>& effects, int depth) {
        return collect_region(std::move(results), nodes_of(effects), depth);
      },
      "results"_a, "effects"_a, "depth"_a);
  module.def(
      "effects_in",
      [](const Region& region) {
        std::vector<Effect> effects;
        for (const NodePtr& node : region.nodes) {
          if (node->has_effects) effects.push_back({node});
        }
        return effects;
      },
      "region"_a);
  module.def("results_of", [](const Region& region) { return region.results; }, "region"_a);
  module.def("replay", &replay, "builder"_a, "region"_a, "substitutions"_a, "successors"_a, "effects"_a);
  module.def("residuals_of_step", &residuals_of_step, "backward"_a, "forward_end"_a);
  module.def("residuals_of_program", &residuals_of_program, "backward"_a, "forward_end"_a, "also_forward"_a);
  module.def("arguments_read", &arguments_read, "region"_a);
  module.def("accumulate", &accumulate, "builder"_a, "total"_a, "addend"_a);
}

}  // namespace tx::bindings
