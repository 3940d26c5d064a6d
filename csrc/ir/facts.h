#pragma once

#include "ir/graph.h"

namespace tx {

// What holds of a recorded graph, given the values that its scalars have. A program that is compiled with these facts
// serves every recording of the same structure whose facts have the same key.
struct Facts {
  std::unordered_set<const Node*> passing_checks;
  std::unordered_map<const Node*, int> chosen_operands;  // of selects
  std::unordered_map<const Node*, Ints> in_bounds;       // see attr::DynamicSlice
  std::unordered_set<const Node*> constant_leaves;
  std::string key;
};

}  // namespace tx
