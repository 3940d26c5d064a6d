#include "bindings/bindings.h"

namespace tx::bindings {

void bind_planner(py::module_ module) { module.doc() = "Offsets for buffers with known lifetimes."; }

}  // namespace tx::bindings
