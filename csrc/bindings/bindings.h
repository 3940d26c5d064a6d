#pragma once

#include <pybind11/native_enum.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/sizes.h"
#include "ir/graph.h"

namespace tx::bindings {

namespace py = pybind11;
using namespace py::literals;

void bind_source_lines(py::module_& module);
void bind_guards(py::module_& module);
void bind_device(py::module_& module);
void bind_device_kernels(py::module_& module);
void bind_ir(py::module_& module);
void bind_lowering(py::module_& module);
void bind_runtime(py::module_& module);
void bind_repeated_calls(py::module_& module);
void bind_sizes(py::module_ module);
void bind_planner(py::module_ module);
void bind_gradient(py::module_ module);
void bind_layout(py::module_ module);
void bind_nest(py::module_ module);

// The innermost line on Python's stack that is in none of the library paths.
std::shared_ptr<SourceLine> user_line();

// None is the empty payload. The last owner may be a thread that does not hold the GIL.
inline Payload to_payload(py::handle object) {
  if (object.is_none()) return nullptr;
  return {object.inc_ref().ptr(), [](PyObject* held) {
            const py::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

inline py::object from_payload(const Payload& payload) {
  return payload ? py::reinterpret_borrow<py::object>(static_cast<PyObject*>(payload.get())) : py::none();
}

// Python sees a node with effects only as something to hand back.
struct Effect {
  NodePtr node;
};

inline std::vector<NodePtr> nodes_of(const std::vector<Effect>& effects) {
  std::vector<NodePtr> nodes;
  for (const Effect& effect : effects) nodes.push_back(effect.node);
  return nodes;
}

}  // namespace tx::bindings
