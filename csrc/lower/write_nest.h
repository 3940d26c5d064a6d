// Turns "write this value there" into a kernel.
#pragma once

#include "ir/graph.h"
#include "ir/target.h"
#include "loop/program.h"
#include "transforms/limits.h"

namespace tx::loop {

// A part of the destination's address that is data: an int64 value, clamped to [0, highest], times a stride.
// A value with dimensions follows the leading dimensions of what is written, and those run in order.
struct Displacement {
  Value index;
  Size highest, stride;
  bool is_in_bounds = false;  // then it needs no clamping
};

struct Nest {
  Value value;  // read if it has a place, else computed
  Place destination;
  const Node* reduction = nullptr;  // one that `value` needs at its own index
  std::vector<Displacement> displacements;
  Op combiner = Op::Copy;    // joins each element with what the destination holds, or with the running result
  int64_t running_dim = -1;  // if set, the destination gets the running results along it
  Limits limits;             // of the reduction's operand if there is one, else of `value`. Each has a place.
};

// The kernel, and its buffers by slot.
std::pair<Function, std::vector<BufferId>> build_kernel(const Nest& nest, const ValueMap<Place>& places,
                                                        const Target& target);

}  // namespace tx::loop
