#pragma once

#include "nest/place_allocations.h"

namespace tx::nest {

// Buffers that take turns in the same bytes, each overwriting the one before it element by element. Usually there
// is just one. They are live over [lower, upper), counted in statements.
struct Lifetime {
  std::vector<size_t> buffers;  // positions in PlacedNest::buffers
  int64_t lower, upper;
};

// For every buffer that is not on the heap. Wherever a buffer is allocated, its contents last only from its window
// to their last use in that step, so buffers in one loop can share bytes too.
std::vector<Lifetime> find_lifetimes(const PlacedNest& placed);

}  // namespace tx::nest
