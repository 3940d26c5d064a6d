#pragma once

#include "kernel/program.h"

namespace tx::kernel {

// Two kernels that print equally are the same kernel.
std::string print(const Kernel& kernel);
std::string print(const Program& program);

}  // namespace tx::kernel
