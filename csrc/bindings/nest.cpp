#include "bindings/bindings.h"
#include "planner/loop_allocations.h"

namespace tx::bindings {

void bind_nest(py::module_ module) {
  module.doc() = "Loop nests that are written by hand.";

  using planner::LoopAllocations;
  py::native_enum<LoopAllocations>(module, "LoopAllocations", "enum.Enum")
      .value("relax", LoopAllocations::Relax)
      .value("keep", LoopAllocations::Keep)
      .value("error", LoopAllocations::Error)
      .finalize();
}

}  // namespace tx::bindings
