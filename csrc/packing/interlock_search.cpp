#include "packing/interlock_search.h"

#include <algorithm>
#include <deque>
#include <numeric>

namespace tx::packing {
namespace {

// The offset of `upper` is at least that of `lower` plus a distance, which may be negative.
struct Rule {
  int lower, upper;
  int64_t distance;
};

// Two pieces that are live together must keep one of these.
using Choice = std::pair<Rule, Rule>;

class InterlockSearch {
 public:
  InterlockSearch(const Problem& problem, int64_t capacity, Budget& budget)
      : problem_(problem), capacity_(capacity), budget_(budget), rules_(problem.count()) {
    for_each_meeting(problem, [&](int a, const Piece& of_a, int b, const Piece& of_b) {
      choices_.push_back({{a, b, of_a.top - of_b.bottom}, {b, a, of_b.top - of_a.bottom}});
      budget.spend(10);
    });
    for (const Item& item : problem.items) {
      offsets_.push_back(item.pin.value_or(0));
      const int64_t factor = item.alignment / std::gcd(period_, item.alignment);
      if (__builtin_mul_overflow(period_, factor, &period_)) period_ = kTooHigh;
    }
  }

  Attempt run(int64_t steps) {
    steps_end_ = capped_sum(budget_.spent(), steps);
    for (bool is_consistent = true; !is_out_of_steps();) {
      if (is_consistent) {
        const std::optional<Choice> choice = find_lowest_overlap();
        if (!choice) return {Outcome::Found, offsets_};
        decisions_.push_back({choice->first, choice->second, trail_.size()});
      } else {
        for (; !decisions_.empty() && !decisions_.back().untried; decisions_.pop_back()) withdraw(decisions_.back());
        if (decisions_.empty()) return {Outcome::Impossible};
        Decision& last = decisions_.back();
        withdraw(last);
        last = {*last.untried, std::nullopt, last.trail_size};
      }
      is_consistent = impose(decisions_.back().rule);
    }
    return {Outcome::Undecided};
  }

 private:
  struct Decision {
    Rule rule;
    std::optional<Rule> untried;
    size_t trail_size;
  };

  bool is_out_of_steps() const { return budget_.is_over() || budget_.spent() >= steps_end_; }
  int64_t demand(const Rule& rule) const { return capped_sum(offsets_[rule.lower], rule.distance); }
  bool is_kept(const Rule& rule) const { return offsets_[rule.upper] >= demand(rule); }

  // The rule that lifts less comes first.
  std::optional<Choice> find_lowest_overlap() {
    budget_.spend(50 + 2 * std::ssize(choices_));
    std::optional<Choice> lowest;
    for (auto [first, second] : choices_) {
      if (is_kept(first) || is_kept(second)) continue;
      if (demand(second) < demand(first)) std::swap(first, second);
      if (!lowest || demand(first) < demand(lowest->first)) lowest = {first, second};
    }
    return lowest;
  }

  // Lifts items until all rules are kept. False if they cannot be, or if the steps run out.
  bool impose(const Rule& added) {
    rules_[added.lower].push_back(added);
    // Rules that lift their own start by a multiple of every alignment will do so for ever.
    const int64_t endless = capped_sum(offsets_[added.lower], period_);
    for (std::deque<Rule> pending{added}; !pending.empty(); pending.pop_front()) {
      const Rule rule = pending.front();
      if (is_kept(rule)) continue;
      const Item& item = problem_.items[rule.upper];
      const int64_t offset = align_up(demand(rule), item.alignment);
      if (item.pin || offset > capacity_ - item.size || (rule.upper == added.lower && offset >= endless)) return false;
      trail_.emplace_back(rule.upper, offsets_[rule.upper]);
      offsets_[rule.upper] = offset;
      pending.insert(pending.end(), rules_[rule.upper].begin(), rules_[rule.upper].end());
      budget_.spend(100 + 5 * std::ssize(rules_[rule.upper]));
      if (is_out_of_steps()) return false;
    }
    return true;
  }

  void withdraw(const Decision& decision) {
    rules_[decision.rule.lower].pop_back();
    for (; trail_.size() > decision.trail_size; trail_.pop_back()) offsets_[trail_.back().first] = trail_.back().second;
  }

  const Problem& problem_;
  const int64_t capacity_;
  Budget& budget_;
  int64_t steps_end_ = 0;
  int64_t period_ = 1;  // the least common multiple of the alignments
  std::vector<Choice> choices_;
  std::vector<std::vector<Rule>> rules_;  // by their lower item
  Offsets offsets_;
  std::vector<std::pair<int, int64_t>> trail_;
  std::vector<Decision> decisions_;
};

}  // namespace

Attempt search_interlocked(const Problem& problem, int64_t capacity, int64_t steps, Budget& budget) {
  return InterlockSearch(problem, capacity, budget).run(steps);
}

}  // namespace tx::packing
