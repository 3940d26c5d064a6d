#pragma once

#include "kernel/program.h"

namespace tx::planner {

inline constexpr int64_t kArenaAlignment = 64;  // a cache line, and the widest vector

// Gives every temporary its offset in one arena. Temporaries that are never live together share bytes.
void plan_storage(kernel::Program& program);

}  // namespace tx::planner
