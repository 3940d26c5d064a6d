// Rough estimates of how long loops take on XLA. Work is in elements computed, each about a nanosecond.
#pragma once

#include "ir/graph.h"

namespace tx::stablehlo {

// The carry that a loop counts up to a fixed bound, if it does.
std::optional<size_t> counter_of(const Node& loop);

// For a loop, that of one step.
double work_of(const Node& node);

// All steps of a counted loop take `work` times a factor for it and for each counted loop around it. A factor is the
// largest magnitude among some integer parameters, given by their ids.
struct CountedWork {
  double work;
  std::vector<Ints> factors;
};
std::vector<CountedWork> counted_work(const Computation& computation);

}  // namespace tx::stablehlo
