#pragma once

#include "loop/program.h"

namespace tx::storage {

// For the checking mode, before plan_storage: moves what lies in registers to the arena, and puts an inspection
// around every call, loop and run of instructions. The plan then leaves room for guard zones. See runtime/guards.h.
void guard_storage(loop::Program& program);

}  // namespace tx::storage
