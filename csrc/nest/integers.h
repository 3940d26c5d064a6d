// A nest's indices and sizes are symbolic integers, and may be elements of its tensors.
#pragma once

#include "support/prover.h"

namespace tx::nest {

using namespace symbolic;
// The graph has other things of these names.
using symbolic::Facts;
using symbolic::simplify;

struct Tensor;
using TensorPtr = std::shared_ptr<const Tensor>;

Expr element_of(TensorPtr tensor, Exprs indices);
inline TensorPtr tensor_of(const Atom& element) { return std::static_pointer_cast<const Tensor>(element.tensor); }

}  // namespace tx::nest
