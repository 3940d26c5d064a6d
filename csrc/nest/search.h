// Exact answers about loops whose sizes are numbers, found by halving their ranges. Nothing here mentions a size.
#pragma once

#include "nest/integers.h"

namespace tx::nest {

// An element that serves as an index must lie in [-kDataLimit, kDataLimit], which is checked as it is read.
inline constexpr int64_t kDataLimit = int64_t{1} << 31;

// Both ends included. It may be wider than the truth, never narrower.
struct Span {
  int64_t lowest, highest;
};
using Box = std::map<Expr, Span>;  // by size or variable

// Throws Overflow if the expression, or a part of it, may not fit in 64 bits.
Span span_of(const Expr& expr, const Box& box);

struct SearchResult {
  std::optional<Bindings> step;
  bool gave_up = false;
};

// A step of the loops at which `test` is at least 0. Neither reads an input.
SearchResult find_step(const Expr& test, const Loops& loops);

// The largest value of a size over the loops' steps, or 0 if there is none. It is at most `bound`, and if the search
// gives up, what is returned is still not too small.
int64_t largest_size(const Expr& size, const Loops& loops, int64_t bound);

Loops substitute(Loops loops, const Bindings& bindings);
bool has(const Loops& loops, AtomKind kind);

}  // namespace tx::nest
