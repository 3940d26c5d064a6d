#pragma once

#include "loop/program.h"

namespace tx::loop {

// Two kernels that print equally are the same kernel.
std::string print(const Function& kernel);
std::string print(const Program& program);

}  // namespace tx::loop
