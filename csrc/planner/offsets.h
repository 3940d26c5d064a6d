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
#include <vector>

namespace tx::planner {

// Live over [lower, upper).
struct Interval {
  int64_t lower, upper;
  int64_t size;
};

struct Packing {
  std::vector<int64_t> offsets;
  int64_t height = 0;
};

// Largest first, each at the lowest offset that is free for its whole life. Offsets are sums of sizes.
Packing pack_greedily(const std::vector<Interval>& intervals);

}  // namespace tx::planner
