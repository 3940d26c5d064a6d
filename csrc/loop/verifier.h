#pragma once

#include "loop/program.h"

namespace tx::loop {

// Throws InternalError unless each operand is in scope and of the right type, and each slot and kernel exists.
void verify(const Program& program);

}  // namespace tx::loop
