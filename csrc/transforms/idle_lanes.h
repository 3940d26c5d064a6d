// For a loop that runs while any lane is active: whether a lane can stop as soon as it is not.
#pragma once

#include "transforms/lane_analysis.h"

namespace tx {

// The `any` that the loop's condition depends on, in the body through a carried flag, or in the condition itself.
const Node* find_any(const Node& loop);

// Whether a step changes nothing of a lane that is not active, and leaves it so. It sets `step_counts`.
bool can_stop_lanes(const Node& loop, LaneSplit& split);

}  // namespace tx
