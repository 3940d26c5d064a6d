// Graphs of about a given number of nodes. Each has a shape that could make a compiler quadratic or recurse deeply.
#pragma once

#include "ir/lowering_context.h"

namespace tx::micro {

using Graph = LoweringContext::Request;

Graph chain(int64_t nodes);     // elementwise ops, each on the last one's result
Graph training(int64_t nodes);  // layers whose results are all read again, in reverse
Graph updates(int64_t nodes);   // many parameters, each written in place
Graph branches(int64_t nodes);  // conds, one after another
Graph loops(int64_t nodes);     // loops, one after another
Graph carries(int64_t nodes);   // one loop with many carries

}  // namespace tx::micro
