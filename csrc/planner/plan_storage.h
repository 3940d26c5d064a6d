#pragma once

#include "kernel/program.h"
#include "planner/offsets.h"

namespace tx::planner {

inline constexpr int64_t kArenaAlignment = 64;  // a cache line, and the widest vector

// The buffers of the arena that the program uses. Time counts its statements.
struct Temporaries {
  std::vector<kernel::BufferId> ids;
  std::vector<Request> requests;
};
Temporaries find_temporaries(const kernel::Program& program);

// Gives every temporary its offset in one arena. Temporaries that are never live together share bytes.
// The search is limited by steps and not by time, so a program always gets the same plan.
void plan_storage(kernel::Program& program);

}  // namespace tx::planner
