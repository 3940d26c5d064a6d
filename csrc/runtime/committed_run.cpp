#include "runtime/committed_run.h"

#include <unistd.h>

#include <chrono>
#include <thread>

#include "runtime/aten.h"
#include "runtime/cpu.h"

namespace tx::runtime {
namespace {

constexpr auto kSpinBeforeSleep = std::chrono::milliseconds(2);

// It stays, as it has OpenMP's threads of its own. It does one job at a time.
class Background {
 public:
  // ATen tells a thread only once how many to use, and a forked child has no thread but its own.
  static Background& current() {
    static Background* kept = nullptr;
    if (kept && kept->process_ == getpid() && kept->threads_ == aten_thread_count()) return *kept;
    if (kept && kept->process_ == getpid()) kept->give(nullptr);
    return *(kept = new Background);
  }

  void give(std::function<void()> job) {
    if (job) thread_.keep_off_this_core();
    const std::lock_guard lock(mutex_);
    job_ = std::move(job), has_job_ = true;
    given_.notify_one();
  }

 private:
  Background()
      : thread_([this] {
          // The caller's core is busy with recording.
          limit_threads(std::max(1, std::min(threads_, usable_cores_ - 1)));
          while (const std::function<void()> job = take()) job();
        }) {}

  std::function<void()> take() {
    std::unique_lock lock(mutex_);
    given_.wait(lock, [&] { return has_job_; });
    has_job_ = false;
    return std::move(job_);
  }

  const pid_t process_ = getpid();
  const int threads_ = aten_thread_count();
  std::mutex mutex_;
  std::condition_variable given_;
  std::function<void()> job_;
  bool has_job_ = false;
  const int usable_cores_ = usable_cores();
  DetachedThread thread_;
};

}  // namespace

bool CommittedRun::start(Work work, bool may_go_on) {
  Background* const background = may_go_on ? &Background::current() : nullptr;
  state_ = State::Running;
  if (!background) return run(work), reach(State::Ended), is_committed_;
  std::swap(arena_, Arena::kept());
  background->give([this, work = std::move(work), control = float_control()] {
    set_float_control(control);
    std::swap(arena_, Arena::kept());
    run(work);
    std::swap(arena_, Arena::kept());
    reach(State::Ended);
  });
  wait_for(State::Committed);
  return is_committed_;
}

void CommittedRun::finish() {
  wait_for(State::Ended);
  if (arena_.bytes > Arena::kept().bytes) std::swap(arena_, Arena::kept());
  if (failure_) std::rethrow_exception(failure_);
}

void CommittedRun::run(const Work& work) {
  try {
    work(*this);
  } catch (...) {
    failure_ = std::current_exception();
  }
}

void CommittedRun::reach(State state) {
  const std::lock_guard lock(mutex_);
  state_ = state;
  changed_.notify_all();
}

void CommittedRun::wait_for(State state) {
  // A thread that sleeps tends to be woken on the core of the one that wakes it.
  const auto end = std::chrono::steady_clock::now() + kSpinBeforeSleep;
  while (state_ < state && std::chrono::steady_clock::now() < end) std::this_thread::yield();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return state_ >= state; });
}

}  // namespace tx::runtime
