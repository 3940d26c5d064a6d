// Chooses the loops of one kernel from how it walks memory: which to merge, their order, the one that runs
// along vectors, and the tile that is kept in registers.
#pragma once

#include <algorithm>

#include "ir/target.h"
#include "ir/type.h"

namespace tx::loop {

// What an index is for.
enum class Purpose : uint8_t {
  Load,
  Store,
  Counted,   // its value enters the arithmetic
  Gathered,  // it selects an index that is itself data
};

// What a trial run of a kernel showed.
struct AccessPattern {
  struct Walk {
    Sizes strides;  // one for each dimension
    Purpose use;
  };

  Shape extents;
  Ints reduced;                          // dimensions that are combined into one result
  Ints ordered;                          // dimensions that must run one element after another
  Ints limited;                          // dimensions that end before their extent, where only the running kernel knows
  Sizes interior_begins, interior_ends;  // along each dimension, the stretch in which no pad needs a mask
  std::vector<Walk> walks;
  int vector_ops = 0;     // the cost of one element or one vector
  int per_lane_ops = 0;   // what costs again for each lane
  int element_bytes = 4;  // of the dtype that sets the number of lanes
};

struct Axis {
  int64_t dim;  // a merged axis counts on the last of its dimensions, past that one's extent
  Size extent;
  bool is_ordered = false;
  bool is_limited = false;
  int lanes = 1;
  int64_t unroll = 1;
  Size interior_begin, interior_end;  // in tiles. If it is not empty, it gets a loop of its own.

  int64_t step() const { return lanes * unroll; }
  // Whether only the running kernel knows where it ends.
  bool is_open() const { return is_limited || extent.is_symbolic(); }
  // For an extent that is a formula, these two are estimates.
  int64_t vectors() const { return ceil_div(extent.usual(), lanes); }
  int64_t tiles() const { return ceil_div(extent.usual(), step()); }
};

struct Schedule {
  std::vector<Axis> kept;     // outermost first
  std::vector<Axis> reduced;  // inside those
  int lanes = 1;
  int partial_results = 1;  // independent accumulators for each result
  bool is_fully_unrolled = false;
  int64_t cycles = 0;

  // Whether vectors run along a reduced axis, so that their lanes are combined at the end.
  bool reduces_lanes() const {
    return std::ranges::any_of(reduced, [](const Axis& axis) { return axis.lanes > 1; });
  }
};

Schedule choose_schedule(const AccessPattern& pattern, const Target& target);

}  // namespace tx::loop
