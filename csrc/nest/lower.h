#pragma once

#include "ir/target.h"
#include "loop/program.h"
#include "nest/place_allocations.h"

namespace tx::nest {

struct LoweredNest {
  // Its pointers are the Frame, the inputs and the outputs, all dense. The size of its arena comes from the layout.
  loop::Program program;
  // By handler, what a failed check means. Its detail follows this text.
  std::vector<std::string> failures;
};

// Writes the nest in the loop IR, and runs its passes.
LoweredNest lower(const PlacedNest& placed, const Target& target);

}  // namespace tx::nest
