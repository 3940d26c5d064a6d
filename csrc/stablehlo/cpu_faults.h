#pragma once

#include "ir/graph.h"

namespace tx::stablehlo {

// Spells some ops in another way, for faults of XLA's CPU platform in jaxlib 0.10.2:
// - It hands a large reduction, with the elementwise ops before it, to a library whose maximum and minimum drop NaN.
// - Its compiler crashes on an `and` or an `or` of integers that have just been narrowed.
// - On a CPU with float16 arithmetic it fuses a product and a sum, although a rounding lies between them.
// - It divides by a repeated value as a product with the reciprocal, and fuses one of two products that are added.
//   With `is_exact` it is kept from fusing or reordering any float arithmetic.
Computation avoid_cpu_faults(const Computation& computation, bool is_exact);

}  // namespace tx::stablehlo
