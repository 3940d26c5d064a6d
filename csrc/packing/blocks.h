// Joins items that fit each other exactly into blocks, so that a search has far fewer to place. It may lose plans.
//
//      a stack       a chain        a pinwheel
//     +-------+    +---+-----+    +---+-------+
//     |   b   |    | a |  b  |    |   |  top  |
//     +-------+    +---+-----+    |   +---+---+
//     |   a   |                   +---+---+   |
//     +-------+                   | bottom|   |
//                                 +-------+---+
//
// Spare room that opens and later closes by the same amount takes part as a filler.
#pragma once

#include "packing/budget.h"
#include "packing/problem.h"

namespace tx::packing {

struct Block {
  int64_t lower, upper, size;
  std::vector<std::pair<int, int64_t>> members;  // an item, and its offset within the block
  bool is_absorbed = false;
};

// Which joins are made is left to chance. Gives nothing if an item has a pin, an alignment or a gap.
std::vector<Block> join_into_blocks(const Problem& problem, int64_t capacity, Random& random, Budget& budget);

}  // namespace tx::packing
