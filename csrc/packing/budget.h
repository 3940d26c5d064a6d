// Counts the work of a search, and says when it must stop.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>

namespace tx::packing {

class Budget {
 public:
  Budget(std::optional<int64_t> steps, std::optional<double> seconds, std::function<void()> poll)
      : steps_(steps.value_or(INT64_MAX)), seconds_(seconds), poll_(std::move(poll)), is_late_(seconds == 0.0) {}

  void spend(int64_t steps) {
    spent_ += steps;
    if (spent_ >= next_look_) look_at_clock();
  }

  int64_t spent() const { return spent_; }
  int64_t left() const { return is_late_ ? 0 : steps_ - spent_; }
  bool is_over() const { return left() <= 0; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int64_t kStepsBetweenLooks = 200'000;
  static constexpr double kSecondsBetweenPolls = 0.05;

  void look_at_clock() {
    next_look_ = spent_ + kStepsBetweenLooks;
    const double elapsed = std::chrono::duration<double>(Clock::now() - start_).count();
    is_late_ = seconds_ && elapsed >= *seconds_;
    if (elapsed < last_poll_ + kSecondsBetweenPolls) return;
    last_poll_ = elapsed;
    poll_();
  }

  const int64_t steps_;
  const std::optional<double> seconds_;
  const std::function<void()> poll_;
  const Clock::time_point start_ = Clock::now();
  bool is_late_;
  int64_t spent_ = 0, next_look_ = 0;
  double last_poll_ = 0;
};

}  // namespace tx::packing
