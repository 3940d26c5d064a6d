#pragma once

#include "ir/target.h"
#include "loop/program.h"

namespace tx::codegen {

// An LLVM module whose function `run` has the type runtime::Entry.
// A standalone one also has `@evaluate` for the formulas. See define_formulas.
std::string emit_program(const loop::Program& program, const Target& target, const Sizes& formulas = {},
                         int64_t symbol_count = 0);

}  // namespace tx::codegen
