#pragma once

#include "ir/graph.h"

namespace tx::stablehlo {

inline constexpr int64_t kPollHandler = -1;

// XLA cannot be stopped from outside. So a loop that may be endless runs in stretches of steps, with a call to
// kPollHandler between them, which fails on Ctrl-C. A stretch is a loop of its own, as a call in the body would keep
// XLA from compiling the steps as one function. A loop that counts up to a bound, or a sharded program, stays as it is.
Computation make_loops_interruptible(const Computation& computation);

}  // namespace tx::stablehlo
