// Packs buffers with known lifetimes into one range of bytes. It knows no IR.
//
//   offset
//     ^   +-------+
//     |   |   b   |+---------+      a and b are live together, so they lie apart;
//     | +-+-----+-+|    c    |      c starts after both have ended, and takes their bytes.
//     | |   a   |  |         |
//     +-+-------+--+---------+--> time
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace tx::packing {

// Over [lower, upper), only the bytes [bottom, top) of a buffer are live. That may be none.
struct Gap {
  int64_t lower, upper;
  int64_t bottom = 0, top = 0;
};

// A buffer that is live over [lower, upper).
struct Request {
  int64_t lower, upper;
  int64_t size;
  int64_t alignment = 1;
  std::optional<int64_t> pin;   // the offset that it must have; a multiple of the alignment
  std::optional<int64_t> hint;  // an offset to try first
  std::vector<Gap> gaps;        // in order of time, apart, and within the lifetime
};

enum class Status : uint8_t {
  Optimal,     // no plan is lower, and it is within the capacity
  Fits,        // within the capacity; a lower plan may exist
  Infeasible,  // no plan is within the capacity
  Timeout,     // the time or the steps ran out first
};

// Whatever the status, the offsets are valid: the lowest plan that was found.
struct Packing {
  std::vector<int64_t> offsets;
  int64_t height = 0;
  int64_t lower_bound = 0;  // the most bytes live at once
  Status status = Status::Optimal;
};

// The first greedy plan is always finished. The limits bound the work after it.
struct Limits {
  std::optional<int64_t> capacity;  // without one, the goal is the lowest plan
  std::optional<int64_t> steps;     // a step is one to five nanoseconds; the same steps give the same plan
  std::optional<double> seconds;
  // Called about every 50 ms with the best height so far, if any, and the lower bound. It may throw.
  std::function<void(std::optional<int64_t> height, int64_t lower_bound)> poll;
};

// Throws RuleError if the plan needs 2^63 - 1 bytes or more. Pinned buffers must not overlap each other.
Packing pack(const std::vector<Request>& requests, const Limits& limits);

}  // namespace tx::packing
