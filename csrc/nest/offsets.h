// Lays a nest's buffers out in the arena, once its sizes are known:
//
//   | shared dram | thread 0: dram, l1 | thread 1: dram, l1 | ...
//
// A buffer in l1 that lies outside every parallel loop is in thread 0's.
#pragma once

#include "nest/place_allocations.h"

namespace tx::nest {

struct Machine {
  int64_t threads;
  int64_t ordinary_bytes;  // for all threads together
  int64_t local_bytes;     // of each thread
};

struct BufferLayout {
  int64_t elements = 0;
  int64_t offset = 0;        // in bytes, within its part of the arena
  int64_t arena_offset = 0;  // of thread 0's copy
};

struct NestLayout {
  std::vector<BufferLayout> buffers;  // as in the PlacedNest. Those on the heap are left at 0.
  int64_t ordinary_bytes = 0, local_bytes = 0;
  int64_t thread_stride = 0;
  int64_t arena_bytes = 0;
};

// Throws RuleError, which lists the largest live buffers, if a memory is too small.
NestLayout lay_out(const PlacedNest& placed, const Bindings& sizes, const Machine& machine);

}  // namespace tx::nest
