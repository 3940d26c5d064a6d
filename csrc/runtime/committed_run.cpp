#include "runtime/committed_run.h"

#include <unistd.h>

#include <chrono>

#include "runtime/aten.h"
#include "runtime/cpu.h"

namespace tx::runtime {
namespace {

// It stays, as it has an arena and OpenMP's threads of its own. It does one job at a time.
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
    const std::lock_guard lock(mutex_);
    job_ = std::move(job), has_job_ = true;
    given_.notify_one();
  }

 private:
  Background() {
    start_thread([this] {
      unbind_from_openmp_place(aten_library());
      while (const std::function<void()> job = take()) job();
      delete this;
    });
  }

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
};

}  // namespace

bool CommittedRun::start(Work work, bool may_go_on) {
  Background* const background = may_go_on ? &Background::current() : nullptr;
  state_ = State::Running;
  if (!background) return run(work), is_committed_;
  background->give([this, work = std::move(work), control = float_control()] {
    set_float_control(control);
    run(work);
  });
  wait_for(State::Committed);
  return is_committed_;
}

double CommittedRun::finish() {
  wait_for(State::Ended);
  if (failure_) std::rethrow_exception(failure_);
  return seconds_;
}

void CommittedRun::run(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  try {
    work(*this);
  } catch (...) {
    failure_ = std::current_exception();
  }
  seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  reach(State::Ended);
}

void CommittedRun::reach(State state) {
  const std::lock_guard lock(mutex_);
  state_ = state;
  changed_.notify_all();
}

void CommittedRun::wait_for(State state) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return state_ >= state; });
}

}  // namespace tx::runtime
