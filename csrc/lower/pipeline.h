#pragma once

#include <functional>

#include "ir/graph.h"
#include "ir/target.h"
#include "lower/build_program.h"

namespace tx {

// Told the name and the text of each stage's result. May be empty.
using StageLogger = std::function<void(const std::string& stage, const std::string& text)>;

// From a computation to planned kernels, ready for codegen::emit_program.
loop::Program compile_to_kernels(Computation computation, const Target& target, const StageLogger& log,
                                 const loop::AllocationPolicy& policy = {});

}  // namespace tx
