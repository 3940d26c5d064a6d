// float16 and bfloat16 are 16-bit integers in registers. These two conversions are all that computes on them.
#pragma once

#include "codegen/llvm_writer.h"

namespace tx::codegen {

// To float32, exactly.
Operand widen_half(FunctionWriter& out, const Operand& value);
// From float32, to the nearest and ties to even.
Operand round_to_half(FunctionWriter& out, const Operand& value, DType dtype);

}  // namespace tx::codegen
