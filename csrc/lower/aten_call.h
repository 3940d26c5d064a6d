#pragma once

#include "ir/graph.h"

namespace tx::loop {

// An `aten` node as the words that the runtime reads. A list is its length and then its items.
//   the op's name, a list of characters
//   the result's dtype and number of elements
//   how many results the op has, and the list of those that are kept
//   the number of arguments, and for each its kind and a list: its numbers, or a tensor's dtype and shape
Sizes describe_aten_call(const Node& node);

}  // namespace tx::loop
