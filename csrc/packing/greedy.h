// Two ways to place items one by one, without taking any back. An order lists the items, most urgent first.
// Both give nothing if the budget runs out.
#pragma once

#include <algorithm>
#include <numeric>

#include "packing/budget.h"
#include "packing/problem.h"

namespace tx::packing {

using Order = std::vector<int>;

// By falling `key(item)`.
template <class Key>
Order order_by(const Problem& problem, const Key& key) {
  std::vector<std::pair<decltype(key(0)), int>> keyed;
  for (int k = 0; k < problem.count(); ++k) keyed.emplace_back(key(k), -k);
  std::ranges::sort(keyed, std::greater<>());
  Order order;
  for (const auto& entry : keyed) order.push_back(-entry.second);
  return order;
}

// Builds from the bottom up: the lowest stretch of the skyline takes the most urgent item whose lifetime lies
// within it, and is given up if there is none. It makes no use of gaps. Its time is near n log n however many items
// are live together, so it can be told to finish whatever the budget.
std::optional<Offsets> fill_valleys(const Problem& problem, const Order& order, bool must_finish, Budget& budget);

// Each item in turn takes the lowest offset that is free, or its hint if `follows_hints` and that is free.
std::optional<Offsets> first_fit(const Problem& problem, const Order& order, bool follows_hints, Budget& budget);

}  // namespace tx::packing
