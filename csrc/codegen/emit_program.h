#pragma once

#include "ir/target.h"
#include "kernel/program.h"

namespace tx::codegen {

// An LLVM module whose function `run` has the type runtime::Entry.
std::string emit_program(const kernel::Program& program, const Target& target);

}  // namespace tx::codegen
