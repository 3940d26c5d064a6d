#pragma once

#include <string>

#include "ir/graph.h"

namespace tx {

// The computation as text for people. Names follow the order of the nodes, so equal graphs print equally.
std::string print(const Computation& computation);

// A line for each node, such as "add float32[3]", with its source line as "file:line".
std::vector<std::pair<std::string, std::string>> outline(const Computation& computation);

// What tells a node from others of its op, such as "dims=[1] combiner=add". Often empty.
std::string attribute_text(const Node& node);

}  // namespace tx
