#pragma once

#include "stablehlo/op_writer.h"

namespace tx::stablehlo {

// Writes a legalised node that has neither regions nor effects.
Name write_primitive(OpWriter& out, const Node& node, Names operands);

}  // namespace tx::stablehlo
