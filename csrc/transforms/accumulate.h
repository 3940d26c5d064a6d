#pragma once

#include "ir/builder.h"

namespace tx::gradient {

// The sum of two gradients. That of a row is a row in zeros, and is added to that row alone, so a loop over the rows of
// a tensor has a gradient in linear time.
Value accumulate(Builder& builder, const Value& total, const Value& addend);

}  // namespace tx::gradient
