// Makes one computation for many sizes out of two that differ only in theirs, and one for given sizes out of that.
#pragma once

#include "ir/graph.h"

namespace tx {

// One more than the number of its highest symbol.
int64_t symbol_count(const Computation& computation);

// With these values for the symbols.
Computation specialise(const Computation& computation, const Ints& values);

// A computation apart from its sizes and constants. Sizes of 0 and 1 count as structure.
struct Skeleton {
  explicit Skeleton(const Computation& computation);

  std::string structure;
  Sizes numbers;
  std::vector<bool> is_size;  // for each: otherwise it is a constant's bits
};

// Computations of one structure, and the most specific computation of which they all are instances.
class Family {
 public:
  explicit Family(const Skeleton& first) : formulas_(first.numbers) {}

  // The values for which the family's computation is the one with this skeleton.
  std::optional<Ints> match(const Skeleton& skeleton) const;
  // A wider family and its computation. Nothing if the member differs in no size, or by no formula that is found.
  std::optional<std::pair<Family, Computation>> with(const Computation& member, const Skeleton& skeleton) const;

 private:
  Sizes formulas_;  // of the skeleton's numbers
  Ints positions_;  // for each symbol, a number that is just that symbol
};

}  // namespace tx
