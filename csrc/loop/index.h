#pragma once

#include <compare>
#include <map>

#include "loop/function.h"

namespace tx::loop {

// constant + per_lane * lane + the sum of factor * register. Keeping indices in this form shows which
// accesses are contiguous, and needs no division.
struct Index {
  int64_t constant = 0;
  int64_t per_lane = 0;
  std::map<Reg, int64_t> terms;

  static Index of(Reg reg) { return {.terms = {{reg, 1}}}; }
  auto operator<=>(const Index&) const = default;

  Index operator+(int64_t offset) const { return {constant + offset, per_lane, terms}; }

  Index operator+(const Index& other) const {
    Index sum{constant + other.constant, per_lane + other.per_lane, terms};
    for (const auto& [reg, factor] : other.terms) {
      if ((sum.terms[reg] += factor) == 0) sum.terms.erase(reg);
    }
    return sum;
  }

  Index operator*(int64_t scale) const {
    if (scale == 0) return {};
    Index scaled{constant * scale, per_lane * scale, terms};
    for (auto& [reg, factor] : scaled.terms) factor *= scale;
    return scaled;
  }
};

// An int64 scalar with its sums and scalings taken apart. A vector is one term.
Index index_of(const Function& function, Reg reg);

using Indices = std::vector<Index>;

// Which lanes of the current vector count.
struct Lanes {
  int count = 1;
  int active = 1;
  Reg mask = kNone;  // where that is known only when the kernel runs
};

}  // namespace tx::loop
