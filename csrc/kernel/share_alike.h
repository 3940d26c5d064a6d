#pragma once

#include "kernel/program.h"

namespace tx::kernel {

// Below this, waking another core and moving data to it costs more than it saves.
inline constexpr int64_t kParallelCycles = 6000;
// From this size on, handing half of a buffer to another core and back takes longer than waking that core.
inline constexpr int64_t kResidentBytes = 32 << 10;

// Sets `shared_cycles` of every launch. In a loop, an elementwise kernel goes to as many threads as the kernels with
// which it exchanges a large buffer, however little work it has, so that each part stays in one core's cache.
void share_alike(Program& program);

}  // namespace tx::kernel
