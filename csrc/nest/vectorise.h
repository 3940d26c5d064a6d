#pragma once

#include "ir/target.h"
#include "nest/statement.h"

namespace tx::nest {

// How many steps of the loop can run as one vector: 1 if none can, or if a loop inside it is the better choice.
// An innermost loop is taken unless it checks an index. An axis around reductions is taken if it walks every
// tensor's last dimension, as the columns of a matrix product do.
int lanes_for(const For& loop, const Target& target);

}  // namespace tx::nest
