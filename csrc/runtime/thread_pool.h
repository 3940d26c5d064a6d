#pragma once

#include <functional>

#include "runtime/abi.h"
#include "runtime/cpu.h"
#include "runtime/pacer.h"

namespace tx::runtime {

class ThreadPool;

// The first shard of the share that this thread runs.
int64_t current_shard();

// One run's hold on the process's worker threads.
//
// A worker is offered the same share of every kernel, so its data stays in its cache. A share that its worker
// has not started when the caller is done with its own is taken back, so a busy core delays little. Where
// workers keep losing their cores in the middle of a share, they are left out for a while. While one run holds the
// workers, others run alone. Results never depend on who ran a share.
class Team {
 public:
  // `program` tells apart the programs whose pace is remembered from run to run.
  explicit Team(Entry program = nullptr) : program_(program) {}
  Team(const Team&) = delete;
  ~Team();

  void share(KernelFunction kernel, void* const* slots, int64_t count, int threads);
  // The same for a kernel so small that it may be faster on one thread. See Pacer.
  void share_if_faster(KernelFunction kernel, void* const* slots, int64_t count, int threads);
  void end_lap(Pacer::Clock::time_point now);
  // Puts the workers to sleep, so that they leave the cores to ATen's threads.
  void rest();

  // Called now and then while the caller waits for a worker, whose share may never end.
  std::function<void()> while_waiting = [] {};

 private:
  // Takes hold of the workers if they are wanted and free.
  bool can_share(int threads);

  Entry program_;
  uint32_t control_ = float_control();
  ThreadPool* pool_ = nullptr;
  Pacer* pacer_ = nullptr;
  int paced_threads_ = 0;  // in this lap
};

}  // namespace tx::runtime
