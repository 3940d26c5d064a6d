// Bounds inference: which part of a tensor some statements read.
#pragma once

#include "nest/integers.h"
#include "nest/statement.h"

namespace tx::nest {

struct Region {
  Exprs origin, ends;
  Exprs extents;  // the differences, or 0 where they would be negative
};

// A box around every element of the tensor that the block reads, in terms of the variables outside the block.
//
// It errs only toward being too large, and never reaches outside the tensor. It is the smallest such box where
// `maximum_over` is exact and no loop in the block is empty. Empty if the block does not read the tensor. Throws
// RuleError if a dimension that has no end is read up to no known bound.
std::optional<Region> region_read(const Block& block, const TensorPtr& tensor, const Facts& outside);

}  // namespace tx::nest
