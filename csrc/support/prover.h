// Reasons about symbolic integers, given facts.
#pragma once

#include "support/expr.h"

namespace tx::symbolic {

// Expressions that are known to be at least 0.
using Facts = Exprs;

// Adds what holds at every step of the loops.
Facts inside(const Loops& loops, Facts facts = {});

// While one of these lives, all proofs on its thread share one allowance of steps, worth a fraction of a second.
// After that they fail at once. Without it, a task that needs many proofs could take exponential time.
class Effort {
 public:
  Effort();
  Effort(const Effort&) = delete;
  ~Effort();
};

// True only if it is so. False means that no proof was found in a fixed number of steps.
bool is_contradictory(const Facts& facts);
bool proves_not_negative(const Expr& claim, const Facts& facts);

// Equal to `expr` wherever the facts hold.
Expr simplify(const Expr& expr, const Facts& facts);

}  // namespace tx::symbolic
