#pragma once

#include <array>

#include "ir/layout.h"

namespace tx::layout {

// One element as memory holds it, in the low bytes.
using Element = std::array<uint64_t, 2>;

// A dtype without infinities pads with its largest or lowest number instead. "undef" is written as zero.
Element padding_element(Padding pad, DType dtype);

}  // namespace tx::layout
