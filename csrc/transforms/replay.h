// Computes a recorded region again, in another place and from other values. Reverse loops are made this way.
#pragma once

#include "ir/builder.h"

namespace tx::gradient {

using Substitutions = std::vector<std::pair<Value, Value>>;

// Which effects that no result needs are replayed.
enum class Effects : uint8_t {
  All,
  Outermost,  // those of the region itself. The loops and branches in it are only recomputed, and must not print again.
  None,
};

// Emits the region where `builder` stands, which may be at another depth, and gives its results. What only the first
// of a substitution needs is left out.
//
// Each of `successors` is a result of a loop in the region and one of a later loop that computes the same results and
// then more. The later loop takes the place of the earlier.
Values replay(Builder& builder, const Region& region, const Substitutions& substitutions,
              const Substitutions& successors, Effects effects);

}  // namespace tx::gradient
