// The passes over the loop IR. None changes a bit of any result, but for the order of a loop with a `combiner`.
#pragma once

#include <functional>

#include "loop/program.h"

namespace tx::loop {

struct PassOptions {
  bool shares_loops = true, blocks_in_time = true;
};

// Runs all that follow, in their order, and verifies the result of each. `after` is told each one's name.
void optimise(Program& program, PassOptions options = {}, const std::function<void(const char*)>& after = {});

// Replaces the entry's small buffers by values and variables, and loads each scalar parameter before the loops.
void promote_scalars(Program& program);

// Where a step loads what the step before it has stored, keeps that in a variable.
void forward_stores(Program& program);

// Drops the clamp of an index whose check has passed. In a scalar loop, an index that is not negative takes one test.
void drop_clamps(Program& program);

// Makes a kernel of each outermost loop that threads may share, if it can have work enough for two.
void outline_shared_loops(Program& program);

// Runs the steps of each loop with `lanes` as packets of vectors. Control flow that differs between lanes becomes
// masks.
void vectorise_loops(Program& program);

// Writes out several steps of a short scalar loop, so that more of its loads are in flight.
void unroll_scalar_loops(Program& program);

// Where a step loads x[j - 1], x[j] and x[j + 1], loads one vector, and shifts it together with that of the step
// before. A load that is as wide as a cache line nearly always touches two.
void share_neighbour_loads(Program& program);

// Where a loop's kernels go through a grid that exceeds the cache, lets those of several steps follow each other
// closely.
void block_in_time(Program& program);

// Drops what has no effect and is not used.
void drop_unused(Function& function);

// Sets `shared_cycles` of every launch. In a loop, an elementwise kernel goes to as many threads as the kernels with
// which it exchanges a large buffer, however little work it has, so that each part stays in one core's cache.
void share_alike(Program& program);

}  // namespace tx::loop
