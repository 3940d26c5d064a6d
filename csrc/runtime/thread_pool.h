#pragma once

#include "runtime/abi.h"

namespace tx::runtime {

class ThreadPool;

// One run's hold on the process's worker threads.
//
// A worker is offered the same share of every kernel, so its data stays in its cache. A share that its worker
// has not started when the caller is done with its own is taken back, so a busy core delays little. Where
// workers keep losing their cores in the middle of a share, they are left out for a while. While one run holds the
// workers, others run alone. Results never depend on who ran a share.
class Team {
 public:
  Team() = default;
  Team(const Team&) = delete;
  ~Team();

  void share(KernelFunction kernel, void* const* slots, int64_t count, int threads);
  // Puts the workers to sleep, so that they leave the cores to ATen's threads.
  void rest();

 private:
  ThreadPool* pool_ = nullptr;
};

}  // namespace tx::runtime
