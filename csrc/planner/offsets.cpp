#include "planner/offsets.h"

#include <algorithm>
#include <numeric>

namespace tx::planner {
namespace {

// For each interval, the others that are live at some moment with it.
std::vector<std::vector<int>> find_neighbours(const std::vector<Interval>& intervals, std::vector<int> order) {
  std::ranges::stable_sort(order, {}, [&](int k) { return intervals[k].lower; });
  std::vector<std::vector<int>> neighbours(intervals.size());
  std::vector<int> live;
  for (const int k : order) {
    std::erase_if(live, [&](int other) { return intervals[other].upper <= intervals[k].lower; });
    for (const int other : live) neighbours[other].push_back(k);
    neighbours[k] = live;
    live.push_back(k);
  }
  return neighbours;
}

}  // namespace

Packing pack_greedily(const std::vector<Interval>& intervals) {
  std::vector<int> order(intervals.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<std::vector<int>> neighbours = find_neighbours(intervals, order);
  std::ranges::stable_sort(order, std::greater<>(), [&](int k) { return intervals[k].size; });

  Packing packing{std::vector<int64_t>(intervals.size(), -1)};
  for (const int k : order) {
    std::erase_if(neighbours[k], [&](int other) { return packing.offsets[other] < 0; });
    std::ranges::sort(neighbours[k], {}, [&](int other) { return packing.offsets[other]; });
    int64_t offset = 0;
    for (const int other : neighbours[k]) {
      if (offset + intervals[k].size <= packing.offsets[other]) break;
      offset = std::max(offset, packing.offsets[other] + intervals[other].size);
    }
    packing.offsets[k] = offset;
    packing.height = std::max(packing.height, offset + intervals[k].size);
  }
  return packing;
}

}  // namespace tx::planner
