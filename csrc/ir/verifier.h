// A failure here is a bug in torch_ext: users' mistakes are refused while recording.
#pragma once

#include "ir/graph.h"

namespace tx {

// Checks the operands, regions and results of a loop, a cond or an effect against each other.
void verify_signature(const Node& node);

// Checks every type rule and signature, and that each value is used after its definition and in its scope.
void verify(const Computation& computation);

}  // namespace tx
