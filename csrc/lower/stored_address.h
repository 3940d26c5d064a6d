#pragma once

#include "lower/evaluator.h"

namespace tx::loop {

// Where the operand of a `from_raw` holds the element at `indices`. It divides only where the loops do not already
// follow the tiles, and a vector that provably lies in one row of a face stays one contiguous load.
Index stored_address(KernelContext& context, const Node& from_raw, Indices indices, Lanes lanes);

}  // namespace tx::loop
