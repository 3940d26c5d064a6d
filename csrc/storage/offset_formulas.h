// Places buffers whose sizes are formulas.
#pragma once

#include "storage/plan_storage.h"

namespace tx::storage {

// Puts them above all that the arena holds. `usual_offsets` are a plan for their usual sizes, of which only the order
// is kept: each buffer starts where the highest of those beneath it ends, so no sizes can make two of them meet.
void stack_on_arena(loop::Program& program, const Temporaries& temporaries, const Ints& usual_offsets);

}  // namespace tx::storage
