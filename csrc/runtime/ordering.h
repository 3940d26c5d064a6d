#pragma once

#include "ir/type.h"

namespace tx::runtime {

// For each row of `length` keys, writes the positions of the first `count` in order. NaN is the largest key, and equal
// keys keep their order. It needs no memory but `positions`.
void order_rows(const void* keys, DType dtype, int64_t rows, int64_t length, bool is_falling, int64_t count,
                int64_t* positions);

}  // namespace tx::runtime
