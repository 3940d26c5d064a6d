#pragma once

#include "loop/program.h"
#include "packing/offsets.h"

namespace tx::storage {

inline constexpr int64_t kArenaAlignment = 64;  // a cache line, and the widest vector

// The buffers of the arena that the program uses. Time counts the moments of its entry.
struct Temporaries {
  std::vector<loop::BufferId> ids;
  std::vector<packing::Request> requests;
};
Temporaries find_temporaries(const loop::Program& program);

// Searches for a number of steps that is linear in the buffers. No clock is involved, so plans are repeatable.
packing::Packing pack_temporaries(const std::vector<packing::Request>& requests);

// Gives every temporary its offset in one arena. Temporaries that are never live together share bytes.
// Local memory is planned likewise, within its capacity: see plan_local.h.
void plan_storage(loop::Program& program, int64_t local_capacity = INT64_MAX);

}  // namespace tx::storage
