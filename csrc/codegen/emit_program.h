#pragma once

#include "ir/target.h"
#include "loop/program.h"

namespace tx::codegen {

// An LLVM module whose function `run` has the type runtime::Entry.
std::string emit_program(const loop::Program& program, const Target& target);

}  // namespace tx::codegen
