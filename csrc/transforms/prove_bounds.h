#pragma once

#include "ir/facts.h"

namespace tx {

// Finds the indices in loops that are always in range, and the checks that always pass.
//
// A loop's bounds are parameters, so that one program serves them all. This runs for each recording, with the values
// that they have there. It proves too little rather than too much.
Facts prove_bounds(const Region& recorded);

}  // namespace tx
