#pragma once

#include "ir/builder.h"

namespace tx {

// Records one use of a composite. `bodies` are its decomposition and perhaps a lowering, as closed functions of the
// operands. They are copied, so one recording of each serves every use.
Values apply_composite(Builder& builder, Values operands, attr::Composite attributes,
                       const std::vector<Computation>& bodies);

}  // namespace tx
