// The checks that are made before a run, once the sizes are known.
#pragma once

#include "nest/statement.h"

namespace tx::nest {

// A read that is in range for some sizes, perhaps, but was not proven to be for all.
struct DoubtfulRead {
  std::string reader;
  TensorPtr tensor;
  Exprs indices;
  size_t dim;
  Loops loops;
};

// Throws RuleError, which names a step, if the read leaves its tensor. A read that needs other sizes is passed over.
void check_read(const DoubtfulRead& read, const Bindings& sizes);

// Throws Overflow unless every integer that the nest computes for an index or a size fits in 64 bits.
void check_magnitudes(const Nest& nest, const Bindings& sizes);

}  // namespace tx::nest
