#include "bindings/bindings.h"
#include "support/error.h"

// A digest of the sources, which setup.py writes. Unlike the file on disk, it is that of the code which is running.
extern const char kBuildId[];

PYBIND11_MODULE(_C, module) {
  using namespace tx::bindings;
  module.doc() = "The compiler and runtime of torch_ext.";
  const py::handle rule_error = py::register_exception<tx::RuleError>(module, "RuleError");
  py::register_exception<tx::symbolic::Overflow>(module, "Overflow", rule_error);
  py::register_exception<tx::InternalError>(module, "InternalError");
  module.attr("BUILD_ID") = std::string(kBuildId);
  bind_source_lines(module);
  bind_guards(module);
  bind_ir(module);
  bind_device(module);
  bind_lowering(module);
  bind_runtime(module);
  bind_repeated_calls(module);
  bind_sizes(module.def_submodule("sizes"));
  bind_planner(module.def_submodule("planner"));
  bind_gradient(module.def_submodule("gradient"));
  bind_layout(module.def_submodule("layout"));
  bind_nest(module.def_submodule("nest"));
}
