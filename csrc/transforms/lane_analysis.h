// Finds a dimension along which the elements of a loop's carries never meet: each index along it is a lane.
#pragma once

#include "ir/graph.h"

namespace tx {

inline constexpr int64_t kShared = -1;  // the dimension of a value that is the same for all lanes

struct LaneSplit {
  Size count;
  ValueMap<int64_t> dims;  // of the values that the loop computes, and of its carries and those inside it
  // The versions of large carries that are only updated in parts. They stay whole, and each lane writes its part.
  ValueSet whole;
  // If set, the reduction in `while active.any()`. A lane that is not active no longer changes, and so can stop.
  const Node* any = nullptr;
  Ints step_counts;  // then, the carries that count the steps
};

// The dimension of a node's operand that holds the lanes, given that of its result. Nothing if the node mixes lanes.
std::optional<int64_t> lanes_of_operand(const Node& node, size_t position, int64_t dim);

// Only if a lane's state fits in registers.
std::optional<LaneSplit> find_lanes(const Node& loop, int64_t least_count);

}  // namespace tx
