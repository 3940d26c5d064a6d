// Decides in which scope each buffer of a nest is allocated, and how large it is there.
#pragma once

#include "loop/loop_allocations.h"
#include "nest/verifier.h"

namespace tx::nest {

using loop::LoopAllocations;

struct PlacedBuffer {
  TensorPtr tensor;
  Memory memory;
  Expr elements;              // of a reserved buffer, this mentions only sizes
  std::optional<Expr> scope;  // the variable of the loop that it is allocated in
  bool is_per_thread = false;
  bool is_on_heap = false;

  // What one step of `loops` needs. If `is_exact`, `elements` is the largest of those needs.
  Expr need;
  Loops loops;
  bool is_exact = false;
};

struct PlacedNest {
  VerifiedNest nest;
  std::vector<PlacedBuffer> buffers;
  std::vector<std::string> warnings;  // one for each allocation that stays in a loop
};

// An allocation moves out of every loop that its size does not depend on, but never out of a parallel loop. One
// whose size depends on a loop variable follows the policy. Throws RuleError if it is refused.
PlacedNest place_allocations(const VerifiedNest& nest, LoopAllocations policy);

// The elements to reserve at these sizes. This is the true maximum even where `elements` is only a bound, unless the
// need depends on data or the search for it gives up.
int64_t reserved_elements(const PlacedBuffer& buffer, const Bindings& sizes);

}  // namespace tx::nest
