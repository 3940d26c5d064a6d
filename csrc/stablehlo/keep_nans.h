#pragma once

#include "ir/graph.h"

namespace tx::stablehlo {

// On a CPU, XLA hands a large reduction, with the elementwise ops before it, to a library whose maximum and minimum
// drop NaN. This spells both so that NaN survives, and leaves the reductions to that library, which is fast.
Computation keep_nans(const Computation& computation);

}  // namespace tx::stablehlo
