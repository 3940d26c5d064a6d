#pragma once

#include "nest/statement.h"

namespace tx::nest {

// As in "float32[2*N, N]".
std::string type_text(const Tensor& tensor);
// Close to Python.
std::string print(const Nest& nest);

}  // namespace tx::nest
