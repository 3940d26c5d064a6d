// Questions and changes that the lazy device has for a graph which is not yet closed.
#pragma once

#include "ir/graph.h"

namespace tx {

// The same `values`, computed with each first of `substitutions` replaced by its second.
Values substitute(const Values& values, const std::vector<std::pair<Value, Value>>& substitutions);

// For each of `values`, whether it is, or is computed from, a result of the same node as one of `sources`.
std::vector<bool> depend_on(const Values& values, const Values& sources);

// The nodes behind `values` that compute a value of more than `bytes`, or hold a region that does.
Values larger_than(const Values& values, int64_t bytes);

}  // namespace tx
