// One independent problem, the lowest plan known for it, and the methods that may find a lower one.
#pragma once

#include <memory>

#include "packing/greedy.h"
#include "packing/stacking_search.h"

namespace tx::packing {

class Part {
 public:
  // Makes a first plan, whatever the budget. Hints are followed if they give one that is as low or meets `goal`.
  Part(const Problem& problem, int64_t goal, Budget& budget);

  // Tries a few greedy methods and orders, until one meets the goal.
  void try_greedy_plans(int64_t goal);
  // Looks for a plan within `capacity` for about `steps`. `Impossible` is a proof.
  Outcome search(int64_t capacity, int64_t steps);

  const Problem& problem() const { return problem_; }
  const Offsets& offsets() const { return offsets_; }
  int64_t height() const { return height_; }

 private:
  // Each item's priority is length^length_power * size^size_power, times a factor in [1, 1 + noise).
  Order order_by_shape(int length_power, int size_power, double noise = 0);
  void try_random_orders(int64_t goal, int64_t steps);
  void try_blocks(int64_t capacity, int64_t steps);
  void offer(std::optional<Offsets> offsets);

  const Problem& problem_;
  Budget& budget_;
  Offsets offsets_;
  int64_t height_;
  std::unique_ptr<StackingSearch> stacking_;
  Random random_;
};

}  // namespace tx::packing
