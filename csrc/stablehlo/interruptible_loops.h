#pragma once

#include "ir/graph.h"

namespace tx::stablehlo {

inline constexpr int64_t kPollHandler = -1;

// XLA cannot be stopped from outside. So a loop that may be endless carries a budget of work, and whenever that is
// spent it calls kPollHandler, which fails on Ctrl-C. A program with a call is slower to start, so a loop that counts
// up to a bound does that only with `includes_counted`. A sharded program cannot call, and must not come here.
Computation make_loops_interruptible(const Computation& computation, bool includes_counted);

}  // namespace tx::stablehlo
