// exp, expm1, log, log1p, tanh, erf, sin and cos, and in float32 pow and fmod, as vector code that is right to a few
// units in the last place. A scalar takes the same steps as a lane, so both give the same bits. atan2, and rare cases
// such as the sine of a huge angle, call the C library lane by lane.
#pragma once

#include "codegen/llvm_writer.h"
#include "ir/op_table.h"

namespace tx::codegen {

Operand apply_math(FunctionWriter& out, Op op, const std::vector<Operand>& operands);

// The same through a function that the module defines once.
Operand call_math(FunctionWriter& out, Op op, const std::vector<Operand>& operands);

}  // namespace tx::codegen
