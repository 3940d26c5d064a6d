#pragma once

#include "stablehlo/op_writer.h"

namespace tx::stablehlo {

// An `aten` node as the op that StableHLO has for it. Throws RuleError if there is none.
Name write_aten_op(OpWriter& out, const Node& node, const Names& operands);

}  // namespace tx::stablehlo
