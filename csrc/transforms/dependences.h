// Finds which steps of a counted loop can run together. It errs toward seeing a dependence where there is none.
#pragma once

#include "transforms/integers.h"

namespace tx {

struct Dependences {
  // No step reads or writes an element that another writes.
  bool is_independent = false;
  // If set, that holds only among the steps below this value of the counter, and among those above it.
  std::optional<Affine> pivot;
  // If set, steps can still run together as a wavefront: in this loop of the body, each stays `skew` of its steps
  // behind the one before.
  const Node* skewed = nullptr;
  int skew = 0;
};

// All but the counter must be tensors that are changed by updates alone. `integers` has entered every loop.
Dependences find_dependences(const Node& loop, const CountedLoop& counted, Integers& integers);

}  // namespace tx
