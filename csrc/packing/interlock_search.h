// A search that is complete for items of any outline, where stacking is not:
//
//     +----+----+
//     |  b | a  |     a lies below b at first, and above it later,
//     +----+----+     so neither can be placed before the other.
//     |  a | b  |
//     +----+----+
//
// All items start at offset 0. While two pieces overlap, it puts one above the other, and lifts whatever earlier
// choices have put above that. It prunes far less than stacking does.
#pragma once

#include "packing/budget.h"
#include "packing/problem.h"

namespace tx::packing {

Attempt search_interlocked(const Problem& problem, int64_t capacity, int64_t steps, Budget& budget);

}  // namespace tx::packing
