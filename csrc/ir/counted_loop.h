#pragma once

#include "ir/graph.h"

namespace tx {

// A `while` whose carry number `position` counts up by one over [begin, end). Both are the same at every step.
struct CountedLoop {
  size_t position;
  Value counter, begin, end;
  Value flag;  // if set, the loop also ends where this part of its condition is false

  static std::optional<CountedLoop> of(const Node& loop);
};

}  // namespace tx
