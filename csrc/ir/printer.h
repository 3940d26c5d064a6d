#pragma once

#include <string>

#include "ir/graph.h"

namespace tx {

// The computation as text for people. Names follow the order of the nodes, so equal graphs print equally.
std::string print(const Computation& computation);

// What tells a node from others of its op, such as "dims=[1] combiner=add". Often empty.
std::string attribute_text(const Node& node);

}  // namespace tx
