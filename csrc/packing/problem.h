// Requests in the form that the packing methods work on.
//
// Time is cut into sections, one for each largest set of buffers that are live together. Sizes are counted in grains,
// the largest unit that divides them all. Buffers that no chain of overlapping lifetimes connects are in different
// problems.
#pragma once

#include "packing/offsets.h"

namespace tx::packing {

// Sums stop here instead of overflowing. No plan may reach it.
inline constexpr int64_t kTooHigh = INT64_MAX;

inline int64_t capped_sum(int64_t a, int64_t b) {
  int64_t sum;
  return __builtin_add_overflow(a, b, &sum) ? kTooHigh : sum;
}

inline int64_t align_up(int64_t offset, int64_t alignment) {
  if (alignment == 1 || offset % alignment == 0) return offset;
  return capped_sum(offset, alignment - offset % alignment);
}

// The grains [bottom, top) of an item, which are live over the sections [begin, end).
struct Piece {
  int begin, end;
  int64_t bottom, top;

  bool operator==(const Piece&) const = default;
};

struct Item {
  int request;
  int begin, end;  // of all its pieces
  int64_t size, alignment;
  std::optional<int64_t> pin, hint;
  std::vector<Piece> pieces;  // at least one
  int64_t lower, upper;       // in the requests' own time

  int length() const { return end - begin; }
};

using Offsets = std::vector<int64_t>;  // by item

enum class Outcome : uint8_t { Found, Impossible, Undecided };

struct Attempt {
  Outcome outcome;
  Offsets offsets;  // if found
};

struct Problem {
  std::vector<Item> items;    // in order of `begin`
  std::vector<int64_t> load;  // the grains that are live in each section

  int sections() const { return static_cast<int>(load.size()); }
  int count() const { return static_cast<int>(items.size()); }
  int64_t height_of(const Offsets& offsets) const;
  // Whether a window starts above an item's first byte. The item may then lie above another at one time, and
  // below it at another.
  bool can_interlock() const;
};

// Calls `visit(a, piece of a, b, piece of b)` for all pieces that are live together, in order of a and then of b > a.
template <class Visit>
void for_each_meeting(const Problem& problem, const Visit& visit) {
  for (int a = 0; a < problem.count(); ++a) {
    const Item& first = problem.items[a];
    for (int b = a + 1; b < problem.count() && problem.items[b].begin < first.end; ++b) {
      const Item& second = problem.items[b];
      auto of_a = first.pieces.begin(), of_b = second.pieces.begin();
      while (of_a != first.pieces.end() && of_b != second.pieces.end()) {
        if (of_a->begin < of_b->end && of_b->begin < of_a->end) visit(a, *of_a, b, *of_b);
        ++(of_a->end < of_b->end ? of_a : of_b);
      }
    }
  }
}

int64_t find_grain(const std::vector<Request>& requests);

// Requests of which no byte is ever live are left out.
std::vector<Problem> split_into_problems(const std::vector<Request>& requests, int64_t grain);

// SplitMix64. The standard library's distributions differ between implementations, and plans must not.
class Random {
 public:
  // In [0, 1).
  double next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return static_cast<double>((bits ^ (bits >> 31)) >> 11) * 0x1p-53;
  }

 private:
  uint64_t state_ = 0;
};

}  // namespace tx::packing
