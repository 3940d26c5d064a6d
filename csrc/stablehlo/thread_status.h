#pragma once

#include "ir/graph.h"

namespace tx::stablehlo {

// XLA cannot stop a program, so failure becomes data: a code and a detail that pass through every check and call.
//
// The code is 0 until a check fails, and then its handler's number plus 1. Loops end once it is not 0. A call takes a
// number that identifies the run, and the code, before its operands. It gives the code before its results, which also
// keeps calls in order. The run's number is a new last parameter; the code and the detail are new last results.
Computation thread_status(const Computation& computation);

}  // namespace tx::stablehlo
