#pragma once

#include <string>

#include "ir/graph.h"

namespace tx {

// The computation in the DOT language, with a box around each region.
std::string to_dot(const Computation& computation);

}  // namespace tx
