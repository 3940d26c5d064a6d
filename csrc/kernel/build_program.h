#pragma once

#include "ir/graph.h"
#include "ir/target.h"
#include "kernel/program.h"

namespace tx::kernel {

// Fuses, gives each stored value a buffer and writes the kernels. A value is updated in place wherever
// nothing reads its old contents afterwards. The caller's pointers are the parameters, then the outputs.
Program build_program(const Computation& computation, const Target& target);

}  // namespace tx::kernel
