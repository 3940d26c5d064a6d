// What a person says about a nest: what it computes, and where.
#pragma once

#include "nest/statement.h"

namespace tx::nest {

// tensor[axes] = value
struct Stage {
  TensorPtr tensor;
  Exprs axes;
  FormulaPtr value;
};

// A loop of a stage, by the variable of an axis, a reduction or a split. No stage means outside every loop.
struct Level {
  TensorPtr stage;
  Expr variable;
  bool operator==(const Level&) const = default;
};

// At each step of the level, the part of `tensor` that the step reads is computed or, if there is a `copy`, copied.
struct Placement {
  TensorPtr tensor;
  Level level;
  Memory memory;
  TensorPtr copy;
};

// A new loop around an axis. At each of its steps, the axis runs over `length` of its values.
struct Split {
  Level axis;
  Expr outer;
  int64_t length;
};

struct Schedule {
  Exprs sizes;
  std::vector<TensorPtr> inputs, outputs;
  std::vector<Stage> stages;          // producers before their consumers
  std::vector<Placement> placements;  // a stage without one is computed whole, in ordinary memory
  std::vector<Split> splits;
  std::vector<Level> parallel;
};

}  // namespace tx::nest
