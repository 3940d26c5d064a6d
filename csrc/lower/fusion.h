// Decides which values get memory. Every other value is computed inside the kernels that read it.
#pragma once

#include "ir/cost_model.h"
#include "transforms/limits.h"
#include "transforms/plan_loops.h"

namespace tx::loop {

// A node whose results are in memory, with everything that is fused into it.
struct Step {
  struct Read {
    Value value;
    bool is_aligned;  // only at the index being written, so the step may overwrite it
  };

  const Node* node = nullptr;
  // The stored values that it reads. For a loop or a cond: those that its regions read from outside.
  // The first operand of an update, and the operands that start a loop or a cond, are not listed.
  std::vector<Read> reads;
  const Node* reduction = nullptr;  // the one reduction that it holds, which may be the node itself
  Limits limits;                    // of what it writes
  Limits term_limits;               // of the reduction
};

using Fusion = std::unordered_map<const Node*, Step>;

// The condition of a loop that has a plan is not computed.
Fusion fuse(const Computation& computation, const LoopPlans& plans);

// The operand of a `dot` as ATen reads it, which is through any transpose.
const Value& beneath_transpose(const Value& value);

}  // namespace tx::loop
