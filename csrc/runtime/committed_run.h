// A run of a program that needs no Python, and that says by its one call when it can no longer fail.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>

#include "runtime/arena.h"
#include "runtime/run.h"

namespace tx::runtime {

class CommittedRun : private Host {
 public:
  using Work = std::function<void(Host&)>;

  ~CommittedRun() override { wait_for(State::Ended); }

  // Returns whether it has got to its commit. With `may_go_on`, the rest then runs on another thread.
  bool start(Work work, bool may_go_on);
  // Waits for its end. Throws what ended it after its commit.
  void finish();

 private:
  enum class State : uint8_t { Running, Committed, Ended };

  void run(const Work& work);
  void reach(State state);
  void wait_for(State state);

  void check_interrupts() override {}
  void report_failed_check(int64_t, int64_t) override { throw std::exception(); }
  void call(int64_t, std::span<void* const>) override { is_committed_ = true, reach(State::Committed); }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<State> state_ = State::Ended;
  bool is_committed_ = false;
  std::exception_ptr failure_;
  Arena::Block arena_;  // the caller's, which the other thread borrows
};

}  // namespace tx::runtime
