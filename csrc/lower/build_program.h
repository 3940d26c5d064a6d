#pragma once

#include <functional>

#include "ir/graph.h"
#include "ir/target.h"
#include "loop/loop_allocations.h"
#include "loop/program.h"

namespace tx::loop {

// A stored value whose size changes from one step of a loop to the next.
struct VaryingBuffer {
  std::string text;  // the op and the type
  Location made, sliced;
};

// Says what becomes of each. It refuses one by throwing.
using AllocationPolicy = std::function<loop::LoopAllocations(const VaryingBuffer&)>;

// Fuses, gives each stored value a buffer and writes the kernels. A value is updated in place wherever
// nothing reads its old contents afterwards. The caller's pointers are the parameters, then the outputs.
Program build_program(const Computation& computation, const Target& target, const AllocationPolicy& policy);

}  // namespace tx::loop
