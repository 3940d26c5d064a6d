// StableHLO's shapes are constants, so a window is padded to its bound and masked.
#pragma once

#include "ir/builder.h"

namespace tx::stablehlo {

// Each takes the node and its operands' replacements. The result may hold an `update_slice` with steps.
Value padded_window(Builder& builder, const Node& window, const Values& operands);
Value padded_update(Builder& builder, const Node& update, const Values& operands);

}  // namespace tx::stablehlo
