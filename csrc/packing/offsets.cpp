#include "packing/offsets.h"

#include <algorithm>

#include "packing/part.h"
#include "packing/validator.h"
#include "support/error.h"

namespace tx::packing {
namespace {

constexpr int64_t kFirstRoundSteps = 200'000;
constexpr int kMissesInRound = 3;

// Heights are in grains.
class Packer {
 public:
  Packer(const std::vector<Request>& requests, const Limits& limits)
      : requests_(requests),
        limits_(limits),
        budget_(limits.steps, limits.seconds, [this] { report(); }),
        grain_(find_grain(requests)),
        problems_(split_into_problems(requests, grain_)) {
    if (limits.capacity) capacity_ = *limits.capacity / grain_;
    for (const Problem& problem : problems_) most_live_ = std::max(most_live_, std::ranges::max(problem.load));
    least_height_ = most_live_;
    for (const Request& request : requests) {
      least_height_ = std::max(least_height_, capped_sum(request.pin.value_or(0) / grain_, request.size / grain_));
    }
    if (!to_bytes(least_height_)) throw RuleError("they need 2^63 - 1 bytes or more");
  }

  Packing run() {
    for (const Problem& problem : problems_) parts_.emplace_back(problem, goal(), budget_);
    for (Part& part : parts_) part.try_greedy_plans(goal());
    for (int64_t steps = kFirstRoundSteps; !is_settled() && !budget_.is_over(); steps = capped_sum(steps, steps)) {
      search_one_round(steps);
    }
    return finish();
  }

 private:
  int64_t goal() const { return std::max(capacity_.value_or(0), least_height_); }
  bool is_infeasible() const { return capacity_ && least_height_ > *capacity_; }
  bool is_settled() const { return is_infeasible() || height() <= goal(); }

  // Of the whole plan, with the buffers that are never live.
  int64_t height() const {
    int64_t height = least_height_;
    for (const Part& part : parts_) height = std::max(height, part.height());
    return height;
  }

  // Aims at the goal. Failing that, bisects between the goal and the best plan, to have a good one when time is up.
  void search_one_round(int64_t steps) {
    int64_t missed = goal();
    if (aim_at(goal(), steps) == Outcome::Found) return;
    if (capacity_) steps /= 8;
    for (int misses = 0; misses < kMissesInRound && !is_settled() && !budget_.is_over();) {
      const int64_t target = missed + (height() - missed) / 2;
      if (target <= missed) return;
      const Outcome outcome = aim_at(target, steps);
      if (outcome != Outcome::Found) missed = target;
      misses += outcome == Outcome::Undecided;
    }
  }

  Outcome aim_at(int64_t target, int64_t steps) {
    Outcome worst = Outcome::Found;
    for (Part& part : parts_) {
      if (part.height() <= target) continue;
      const Outcome outcome = budget_.is_over() ? Outcome::Undecided : part.search(target, steps);
      if (outcome == Outcome::Impossible) {
        least_height_ = target + 1;
        return outcome;
      }
      if (outcome == Outcome::Undecided) worst = outcome;
    }
    return worst;
  }

  std::optional<int64_t> to_bytes(int64_t grains) const {
    return grains <= (kTooHigh - 1) / grain_ ? std::optional(grains * grain_) : std::nullopt;
  }

  void report() const {
    if (!limits_.poll) return;
    limits_.poll(parts_.size() == problems_.size() ? to_bytes(height()) : std::nullopt, most_live_ * grain_);
  }

  Status status() const {
    if (is_infeasible()) return Status::Infeasible;
    if (height() == least_height_) return Status::Optimal;
    return height() <= goal() ? Status::Fits : Status::Timeout;
  }

  Packing finish() const {
    const std::optional<int64_t> bytes = to_bytes(height());
    if (!bytes) throw RuleError("the lowest plan that was found needs 2^63 - 1 bytes or more");
    Packing packing{.height = *bytes, .lower_bound = most_live_ * grain_, .status = status()};
    for (const Request& request : requests_) packing.offsets.push_back(request.pin.value_or(0));
    for (const Part& part : parts_) {
      for (int k = 0; k < part.problem().count(); ++k) {
        packing.offsets[part.problem().items[k].request] = part.offsets()[k] * grain_;
      }
    }
    return packing;
  }

  const std::vector<Request>& requests_;
  const Limits& limits_;
  Budget budget_;
  const int64_t grain_;
  const std::vector<Problem> problems_;
  std::vector<Part> parts_;
  std::optional<int64_t> capacity_;
  int64_t most_live_ = 0;
  int64_t least_height_ = 0;  // no plan is lower
};

}  // namespace

Packing pack(const std::vector<Request>& requests, const Limits& limits) {
  Packing packing = Packer(requests, limits).run();
  validate(requests, packing);
  return packing;
}

}  // namespace tx::packing
