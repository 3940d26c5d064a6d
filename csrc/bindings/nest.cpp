#include "bindings/bindings.h"

namespace tx::bindings {

void bind_nest(py::module_ module) { module.doc() = "Loop nests that are written by hand."; }

}  // namespace tx::bindings
