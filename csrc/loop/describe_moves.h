// What generated code tells the runtime about a move between layouts. runtime/moves.cpp reads it.
#pragma once

#include "loop/program.h"

namespace tx::loop {

// Its buffers are the stored side, then the plain one.
Ints describe(const Tile& tile);

// Its buffers are the sources, and then for each variant the function and its slots. Those in local memory are null.
Ints describe(const StreamedLaunch& launch, const Program& program);

}  // namespace tx::loop
