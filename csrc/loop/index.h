#pragma once

#include <compare>
#include <map>

#include "loop/function.h"

namespace tx::loop {

// constant + per_lane * lane + the sum of factor * register. Keeping indices in this form shows which
// accesses are contiguous, and needs no division.
struct Index {
  Size constant, per_lane;
  std::map<Reg, Size> terms;

  static Index of(Reg reg) { return {.terms = {{reg, 1}}}; }
  bool operator==(const Index&) const = default;
  std::strong_ordering operator<=>(const Index& other) const;  // for maps

  Size factor_of(Reg reg) const { return terms.contains(reg) ? terms.at(reg) : Size(); }

  Index operator+(const Size& offset) const { return {constant + offset, per_lane, terms}; }

  Index operator+(const Index& other) const {
    Index sum{constant + other.constant, per_lane + other.per_lane, terms};
    for (const auto& [reg, factor] : other.terms) {
      if ((sum.terms[reg] += factor) == 0) sum.terms.erase(reg);
    }
    return sum;
  }

  Index operator*(const Size& scale) const {
    if (scale == 0) return {};
    Index scaled{constant * scale, per_lane * scale, terms};
    for (auto& [reg, factor] : scaled.terms) factor *= scale;
    return scaled;
  }
};

// An int64 scalar with its sums and scalings taken apart. A vector is one term.
Index index_of(const Function& function, Reg reg);

// Both ends included. It may be wider than the truth, never narrower.
struct SizeRange {
  Size lowest, highest;
};

using Indices = std::vector<Index>;

// Which lanes of the current vector count.
struct Lanes {
  int count = 1;
  int active = 1;
  Reg mask = kNone;  // where that is known only when the kernel runs
};

}  // namespace tx::loop
