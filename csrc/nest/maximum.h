// The largest value that an expression takes over the steps of nested loops, as an expression of what lies outside.
#pragma once

#include "nest/integers.h"

namespace tx::nest {

struct Maximum {
  // Never too small. Empty if no bound was found. It means nothing where the loops have no step.
  std::optional<Expr> value;
  bool is_exact = true;    // some step reaches it, if there is any step
  bool has_a_step = true;  // proven, wherever the facts hold
};

// The result is exact for what is made of sums, constant multiples, min, max, select, and division and remainder by
// constants, and for products that only rise or only fall. It gives way to an upper bound where divisors have a
// common period above 64, where the formula would have hundreds of terms, or where an inner loop is empty in the
// middle of an outer one's range.
Maximum maximum_over(const Expr& expr, const Loops& loops, const Facts& outside);

// An upper bound that reads no input: 16 for min(16, counts[i]). Empty if none was found.
std::optional<Expr> bound_without_data(const Expr& expr);

}  // namespace tx::nest
