// Loads and stores of the loop IR as LLVM instructions.
#pragma once

#include "codegen/llvm_writer.h"
#include "loop/function.h"

namespace tx::codegen {

// `memory` points to the buffer. `avoids_masks` keeps a partial vector from being a masked access, which would keep a
// small buffer out of registers. A store returns nothing.
Operand emit_access(FunctionWriter& out, const loop::Instruction& access, const std::string& memory,
                    std::vector<Operand> operands, bool avoids_masks);

// The vector 0, 1, 2, ...
Operand lane_numbers(int lanes);

}  // namespace tx::codegen
