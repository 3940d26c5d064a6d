// The layout ops in plain primitives, for consumers that choose their own storage.
#pragma once

#include "ir/graph.h"

namespace tx::layout {

// Keeps the values and drops the layouts. `raw` and a stream that reduces, whose values depend on one, are spelled out.
Computation erase_layouts(const Computation& computation);

}  // namespace tx::layout
