#pragma once

#include "ir/graph.h"

namespace tx::stablehlo {

// Drops the checks, and rewrites the primitives that have no equal in StableHLO by those that have.
Computation legalise(const Computation& computation, bool inline_composites);

}  // namespace tx::stablehlo
