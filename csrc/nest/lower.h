#pragma once

#include "ir/target.h"
#include "kernel/program.h"
#include "nest/place_allocations.h"

namespace tx::nest {

struct LoweredNest {
  // Its pointers are the Frame, the inputs and the outputs, all dense. The size of its arena comes from the layout.
  kernel::Program program;
  // By handler, what a failed check means. Its detail follows this text.
  std::vector<std::string> failures;
};

// A parallel loop becomes a kernel that threads share, a loop around one becomes a loop of the program, and any other
// outermost statement becomes a plain kernel.
LoweredNest lower(const PlacedNest& placed, const Target& target);

}  // namespace tx::nest
