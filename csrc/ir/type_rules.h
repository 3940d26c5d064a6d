#pragma once

#include "ir/graph.h"

namespace tx {

// The type of a single-result op. Throws RuleError with the op, the rule and the types received.
Type infer_type(Op op, const Values& operands, const Attributes& attributes);

// What a reduction by `combiner` gives for no elements.
Bits identity_of(Op combiner, DType dtype);

}  // namespace tx
