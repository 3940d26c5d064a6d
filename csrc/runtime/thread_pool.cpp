#include "runtime/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <utility>

#include "runtime/aten.h"

namespace tx::runtime {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kSpinTime = std::chrono::microseconds(200);  // before an idle worker sleeps
constexpr int kSpinsPerYield = 256;
// A wait this long, and longer than the caller's own share, means that the worker has lost its core.
constexpr auto kStall = std::chrono::microseconds(500);
// Stalls may take one part in so many of the time. Past that, and past a few by chance, the caller works alone.
constexpr int kTimePerStall = 16;
constexpr auto kExcusedStalls = std::chrono::milliseconds(6);
constexpr size_t kMaxPacers = 64;

thread_local int64_t running_shard = 0;

void relax(int spins) {
  if (spins % kSpinsPerYield == 0) return std::this_thread::yield();
  spin_hint();
}

}  // namespace

int64_t current_shard() { return running_shard; }

enum State : int { kIdle, kOffered, kRunning };

// All that passes between the caller and a worker fits one cache line.
struct alignas(128) Worker {
  std::atomic<int> state = kIdle;
  std::atomic<int> is_asleep = false;
  std::atomic<bool> should_rest = false;
  uint32_t control = 0;  // the caller's, so that results do not depend on who runs a share
  KernelFunction kernel = nullptr;
  void* const* slots = nullptr;
  int64_t begin = 0, end = 0;

  bool try_to_run(uint32_t& own_control) {
    int offered = kOffered;
    if (!state.compare_exchange_strong(offered, kRunning)) return false;
    if (control != own_control) set_float_control(own_control = control);
    running_shard = begin;
    kernel(slots, begin, end);
    running_shard = 0;
    state.store(kIdle, std::memory_order_release);
    return true;
  }

  void serve() {
    unbind_from_openmp_place(aten_library());
    uint32_t own_control = float_control();
    for (;;) {
      Clock::time_point idle_since;
      for (int spins = 1; state.load(std::memory_order_relaxed) != kOffered; ++spins) {
        relax(spins);
        if (spins % kSpinsPerYield != 0) continue;
        if (idle_since == Clock::time_point()) idle_since = Clock::now();
        if (should_rest.load(std::memory_order_relaxed) || Clock::now() - idle_since > kSpinTime) {
          sleep();
          idle_since = {};
        }
      }
      try_to_run(own_control);
    }
  }

  // A wake-up that is missed here costs only time: the caller takes the share back, and wakes us next time.
  void sleep() {
    is_asleep = true;
    if (state != kOffered) is_asleep.wait(true);
    is_asleep = false;
  }

  void offer(KernelFunction function, void* const* pointers, int64_t first, int64_t last, uint32_t settings) {
    control = settings;
    kernel = function;
    slots = pointers;
    begin = first;
    end = last;
    should_rest.store(false, std::memory_order_relaxed);
    state.store(kOffered, std::memory_order_release);
    if (is_asleep.load(std::memory_order_relaxed) && is_asleep.exchange(false)) is_asleep.notify_one();
  }
};

class ThreadPool {
 public:
  // Never freed, as its threads never end. A forked child has none of them, and starts a pool of its own.
  static ThreadPool* try_to_hold() {
    static std::atomic<ThreadPool*> current = [] {
      pthread_atfork(nullptr, nullptr, [] { current = new ThreadPool; });
      return new ThreadPool;
    }();
    ThreadPool* const pool = current;
    return pool->is_held.exchange(true, std::memory_order_acquire) ? nullptr : pool;
  }

  // Returns how many of the wanted workers exist.
  int grow_to(int wanted) {
    while (std::ssize(workers) < wanted && start_worker()) continue;
    return std::min(wanted, static_cast<int>(workers.size()));
  }

  void note_stall(Clock::duration stall) {
    paid_off_ = std::max(paid_off_, Clock::now()) + kTimePerStall * stall;
    is_contended_ = true;
  }

  bool is_contended() {
    return is_contended_ = is_contended_ && paid_off_ - Clock::now() > kTimePerStall * kExcusedStalls;
  }

  Pacer& pacer_of(Entry program) {
    if (pacers_.size() >= kMaxPacers && !pacers_.contains(program)) pacers_.clear();
    return pacers_[program];
  }

  std::atomic<bool> is_held = false;
  std::deque<Worker> workers;

 private:
  bool start_worker() {
    try {
      DetachedThread([&worker = workers.emplace_back()] { worker.serve(); });
    } catch (const std::system_error&) {
      workers.pop_back();
      return false;
    }
    return true;
  }

  std::unordered_map<Entry, Pacer> pacers_;
  Clock::time_point paid_off_;
  bool is_contended_ = false;
};

Team::~Team() {
  if (pool_) pool_->is_held.store(false, std::memory_order_release);
}

bool Team::can_share(int threads) {
  if (threads > 1 && !pool_) pool_ = ThreadPool::try_to_hold();
  return threads > 1 && pool_;
}

void Team::share(KernelFunction kernel, void* const* slots, int64_t count, int threads) {
  const int helpers = can_share(threads) && !pool_->is_contended() ? pool_->grow_to(threads - 1) : 0;
  if (helpers == 0) return kernel(slots, 0, count);
  const auto boundary = [&](int share) { return (count * share + helpers) / (helpers + 1); };
  for (int k = 0; k < helpers; ++k) pool_->workers[k].offer(kernel, slots, boundary(k + 1), boundary(k + 2), control_);
  const Clock::time_point start = Clock::now();
  kernel(slots, 0, boundary(1));
  Clock::time_point waiting_since;
  for (int k = 0; k < helpers; ++k) {
    Worker& worker = pool_->workers[k];
    for (int spins = 1;; ++spins) {
      const int state = worker.state.load(std::memory_order_acquire);
      if (state == kIdle || (state == kOffered && worker.try_to_run(control_))) break;
      if (spins == kSpinsPerYield && waiting_since == Clock::time_point()) waiting_since = Clock::now();
      if (spins % (kSpinsPerYield * kSpinsPerYield) == 0) while_waiting(), spins = kSpinsPerYield;
      relax(spins);
    }
  }
  if (waiting_since == Clock::time_point()) return;
  const Clock::duration excess = (Clock::now() - waiting_since) - (waiting_since - start);
  if (excess > kStall) pool_->note_stall(excess);
}

void Team::share_if_faster(KernelFunction kernel, void* const* slots, int64_t count, int threads) {
  if (!can_share(threads)) return kernel(slots, 0, count);
  if (!pacer_) (pacer_ = &pool_->pacer_of(program_))->start_run(Clock::now());
  paced_threads_ = std::max(paced_threads_, threads);
  share(kernel, slots, count, pacer_->works_alone() ? 1 : threads);
}

void Team::end_lap(Clock::time_point now) {
  if (paced_threads_) pacer_->end_lap(now, std::exchange(paced_threads_, 0));
}

void Team::rest() {
  if (!pool_) return;
  for (Worker& worker : pool_->workers) worker.should_rest.store(true, std::memory_order_relaxed);
}

}  // namespace tx::runtime
