// Chooses for each counted loop whether its steps run as the lanes of vectors, and whether threads may share them.
#pragma once

#include "ir/target.h"
#include "transforms/dependences.h"

namespace tx {

struct LoopPlan {
  // A value of the counter: a constant, and values with their factors.
  struct Pivot {
    int64_t constant;
    std::vector<std::pair<Value, int64_t>> terms;
  };

  // A read or a write, whose row is the counter plus `offset`.
  struct RowAccess {
    Value tensor;
    int64_t offset;
    bool is_write;
  };

  CountedLoop counted;
  // All that it does with the tensors that loops change. Empty unless each is of this kind.
  std::vector<RowAccess> row_accesses;
  bool is_independent = false;
  std::optional<Pivot> pivot;  // see Dependences
  int lanes = 1, copies = 1;   // so many steps run at once, as `copies` vectors
  int skew = 0;                // if it is in a wavefront: see Dependences
  int64_t usual_steps = 0;     // an estimate
  int64_t most_steps = 0;      // 0 if nothing bounds them
  bool is_uneven = false;      // later steps have more work than earlier ones, or less
};

// Has the loops that end only by their counter.
using LoopPlans = std::unordered_map<const Node*, LoopPlan>;

LoopPlans plan_loops(const Computation& computation, const Target& target);

}  // namespace tx
