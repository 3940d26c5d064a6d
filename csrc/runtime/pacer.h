#pragma once

#include <chrono>

namespace tx::runtime {

// Finds out whether a loop of small kernels is faster on one thread. That depends on how far apart the cores are,
// which on a virtual machine changes from second to second. So now and then it times the other way for a few laps,
// and keeps what is faster. These trials cost at most a fiftieth of the time, and the results' bits are the same.
class Pacer {
 public:
  using Clock = std::chrono::steady_clock;

  bool works_alone() const { return prefers_alone_ != is_on_trial_; }
  void start_run(Clock::time_point now);
  // Laps have about equal work. `threads` is the most that the loop's kernels take.
  void end_lap(Clock::time_point now, int threads);

 private:
  bool prefers_alone_ = false, is_on_trial_ = false;
  int laps_ = 0;  // since the run started or the way changed
  Clock::time_point lap_start_;
  Clock::duration last_lap_{}, usual_lap_{}, credit_{};
};

}  // namespace tx::runtime
