#include "packing/part.h"

#include "packing/blocks.h"
#include "packing/interlock_search.h"

namespace tx::packing {
namespace {

// The searches recurse once for each item, and store each pair that is live together. Beyond these sizes a single
// descent would take seconds.
constexpr int kMostSearchedItems = 5000;
constexpr int64_t kMostSearchedPairs = 2'000'000;
constexpr int kAttemptsWithBlocks = 64;

bool is_small_enough_to_search(const Problem& problem) {
  if (problem.count() > kMostSearchedItems) return false;
  int64_t pairs = 0;
  for (auto item = problem.items.begin(); item != problem.items.end() && pairs <= kMostSearchedPairs; ++item) {
    for (auto other = item + 1; other != problem.items.end() && other->begin < item->end; ++other) {
      pairs += std::ssize(item->pieces) + std::ssize(other->pieces) - 1;
    }
  }
  return pairs <= kMostSearchedPairs;
}

}  // namespace

Part::Part(const Problem& problem, int64_t goal, Budget& budget) : problem_(problem), budget_(budget) {
  offsets_ = *fill_valleys(problem, order_by_shape(1, 1), true, budget);
  height_ = problem.height_of(offsets_);
  if (std::ranges::none_of(problem.items, [](const Item& item) { return item.hint.has_value(); })) return;

  const Order hinted_first = order_by(
      problem, [&](int k) { return std::pair(-problem.items[k].hint.value_or(kTooHigh), problem.items[k].size); });
  const std::optional<Offsets> hinted = first_fit(problem, hinted_first, true, budget);
  if (!hinted || problem.height_of(*hinted) > std::max(goal, height_)) return;
  offsets_ = *hinted;
  height_ = problem.height_of(offsets_);
}

void Part::try_greedy_plans(int64_t goal) {
  const auto goes_on = [&] { return height_ > goal && !budget_.is_over(); };
  if (goes_on()) offer(first_fit(problem_, order_by_shape(0, 1), false, budget_));
  if (goes_on()) offer(fill_valleys(problem_, order_by_shape(1, 0), false, budget_));
  if (goes_on()) offer(first_fit(problem_, order_by_shape(1, 1), false, budget_));
}

Outcome Part::search(int64_t capacity, int64_t steps) {
  if (!stacking_ && is_small_enough_to_search(problem_))
    stacking_ = std::make_unique<StackingSearch>(problem_, budget_);
  // One descent of the search costs as much as many greedy plans, so on larger problems those get a share.
  try_random_orders(capacity, stacking_ ? steps / 16 : steps);
  if (height_ <= capacity) return Outcome::Found;
  if (!stacking_) return Outcome::Undecided;

  try_blocks(capacity, capped_sum(steps, steps));
  if (height_ <= capacity) return Outcome::Found;

  Attempt attempt = stacking_->run(capacity, steps);
  if (attempt.outcome != Outcome::Found && problem_.can_interlock()) {
    attempt = search_interlocked(problem_, capacity, steps, budget_);
  }
  if (attempt.outcome == Outcome::Found) offer(std::move(attempt.offsets));
  return attempt.outcome;
}

void Part::try_blocks(int64_t capacity, int64_t steps) {
  for (const int64_t start = budget_.spent();
       height_ > capacity && budget_.spent() - start < steps && !budget_.is_over();) {
    const std::vector<Block> blocks = join_into_blocks(problem_, capacity, random_, budget_);
    if (blocks.empty() || 10 * std::ssize(blocks) > 9 * problem_.count()) return;
    std::vector<Request> requests;
    for (const Block& block : blocks) requests.push_back({block.lower, block.upper, block.size});
    Offsets offsets(problem_.count());
    const auto place = [&](const Problem& joined) {
      const Attempt attempt = StackingSearch(joined, budget_, random_).run(capacity, steps / kAttemptsWithBlocks);
      for (int k = 0; k < std::ssize(attempt.offsets); ++k) {
        for (const auto& [item, within] : blocks[joined.items[k].request].members)
          offsets[item] = attempt.offsets[k] + within;
      }
      return attempt.outcome == Outcome::Found;
    };
    if (std::ranges::all_of(split_into_problems(requests, 1), place)) offer(std::move(offsets));
  }
}

void Part::try_random_orders(int64_t goal, int64_t steps) {
  const int64_t start = budget_.spent();
  while (height_ > goal && budget_.spent() - start < steps && !budget_.is_over()) {
    const int power = 1 + static_cast<int>(4 * random_.next());
    const double noise = random_.next();
    if (random_.next() < 0.75) {
      offer(fill_valleys(problem_, order_by_shape(power, 1, noise), false, budget_));
    } else {
      offer(first_fit(problem_, order_by_shape(power > 2, power, noise), false, budget_));
    }
  }
}

Order Part::order_by_shape(int length_power, int size_power, double noise) {
  budget_.spend(100 * problem_.count());
  return order_by(problem_, [&](int k) {
    const Item& item = problem_.items[k];
    double priority = 1 + noise * random_.next();
    for (int power = 0; power < length_power; ++power) priority *= item.length();
    for (int power = 0; power < size_power; ++power) priority *= static_cast<double>(item.size);
    return std::tuple(priority, item.size, item.length());
  });
}

void Part::offer(std::optional<Offsets> offsets) {
  if (!offsets || problem_.height_of(*offsets) >= height_) return;
  offsets_ = std::move(*offsets);
  height_ = problem_.height_of(offsets_);
}

}  // namespace tx::packing
