// Runs the kernels of several steps of a stencil together, some rows at a time, so that those stay in the cache.
#pragma once

#include <vector>

#include "runtime/thread_pool.h"

namespace tx::runtime {

// Generated code gives this as int64s.
struct Deferral {
  int64_t table_size;
  int64_t first_row, rows, per_shards;  // shard k starts at row first_row + k * rows / per_shards
  // The rest is the same for all kernels of a loop.
  int64_t lag;    // by so many rows, each kernel must stay behind the one before
  int64_t depth;  // kernels that run together
  int64_t tile;   // rows that each takes at a time
};

class DeferredLaunches {
 public:
  // Returns whether it is time to run them.
  bool add(KernelFunction kernel, void* const* table, int64_t shards, const Deferral& deferral);
  void run(Team& team, int threads);

 private:
  struct Stage {
    KernelFunction kernel;
    std::vector<void*> table;
    int64_t shards;
    Deferral deferral;

    void run(int64_t first_row, int64_t end_row) const;
  };

  int64_t edge(int64_t block) const { return block * rows_ / blocks_; }
  void run_block(int64_t block) const;
  void run_seam(int64_t block) const;

  std::vector<Stage> stages_;
  int64_t rows_ = 0, blocks_ = 1;
};

}  // namespace tx::runtime
