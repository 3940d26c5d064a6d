#include "runtime/pacer.h"

#include <algorithm>
#include <utility>

namespace tx::runtime {
namespace {

constexpr int kTimePerTrialTime = 50;
constexpr int kTrialLaps = 3;  // the first wakes the workers and moves the data

}  // namespace

void Pacer::start_run(Clock::time_point now) {
  is_on_trial_ = false;
  laps_ = 0;
  lap_start_ = now;
}

void Pacer::end_lap(Clock::time_point now, int threads) {
  const Clock::duration lap = now - std::exchange(lap_start_, now);
  // Noise only ever makes a lap longer.
  const Clock::duration best = std::min(lap, std::exchange(last_lap_, lap));
  ++laps_;
  if (!is_on_trial_) {
    usual_lap_ = best;
    credit_ = std::min(credit_ + best / kTimePerTrialTime, best * threads);
    if (laps_ < kTrialLaps || credit_ < best * (prefers_alone_ ? 1 : threads - 1)) return;
    credit_ = {};
    is_on_trial_ = true;
    laps_ = 0;
    return;
  }
  credit_ -= std::clamp(lap - usual_lap_, {}, usual_lap_ * threads);
  const bool has_lost = laps_ > 1 && best > usual_lap_ * 5 / 4;
  if (laps_ < kTrialLaps && !has_lost) return;
  if (best < usual_lap_ * 9 / 10) prefers_alone_ = !prefers_alone_;
  is_on_trial_ = false;
  laps_ = 0;
}

}  // namespace tx::runtime
