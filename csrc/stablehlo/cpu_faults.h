#pragma once

#include "ir/graph.h"

namespace tx::stablehlo {

// Spells some ops in another way, for two faults of XLA's CPU platform in jaxlib 0.10.2:
// - It hands a large reduction, with the elementwise ops before it, to a library whose maximum and minimum drop NaN.
// - Its compiler crashes on an `and` or an `or` of integers that have just been narrowed.
Computation avoid_cpu_faults(const Computation& computation);

}  // namespace tx::stablehlo
