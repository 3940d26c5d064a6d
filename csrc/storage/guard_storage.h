#pragma once

#include "kernel/program.h"

namespace tx::storage {

// For the checking mode, before plan_storage: moves what lies in registers to the arena, and puts an inspection
// around every statement. The plan then leaves room for guard zones. See runtime/guards.h.
void guard_storage(kernel::Program& program);

}  // namespace tx::storage
