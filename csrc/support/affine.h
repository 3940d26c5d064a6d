// Affine expressions over numbered integer unknowns, and whether constraints on them can all hold.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <vector>

namespace tx {

// constant + the sum of factor * unknown. Its arithmetic wraps, as that of generated code does.
struct Affine {
  int64_t constant = 0;
  std::map<int, int64_t> terms;

  static Affine of(int unknown) { return {0, {{unknown, 1}}}; }
  auto operator<=>(const Affine&) const = default;

  int64_t factor_of(int unknown) const;
  Affine operator+(const Affine& other) const;
  Affine operator*(int64_t scale) const;
  Affine operator-(const Affine& other) const { return *this + other * -1; }
  Affine operator+(int64_t offset) const { return *this + Affine{offset}; }
  Affine operator-(int64_t offset) const { return *this - Affine{offset}; }
};

// Each is at least 0.
using Constraints = std::vector<Affine>;

// False only if no integers satisfy them all. It may be true although none do.
bool may_hold(Constraints constraints);

}  // namespace tx
