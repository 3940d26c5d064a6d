// Each thread takes a block of rows. Every kernel stops `lag` rows further from the block's edges than the one before,
// so it needs nothing from another thread. The seams that this leaves are filled afterwards:
//
//   kernel 2   bbbbbbssssbbbbbb
//   kernel 1   bbbbbbbssbbbbbbb
//   kernel 0   bbbbbbbbbbbbbbbb
#include "runtime/deferred_launches.h"

#include <algorithm>

namespace tx::runtime {

bool DeferredLaunches::add(KernelFunction kernel, void* const* table, int64_t shards, const Deferral& deferral) {
  stages_.push_back({kernel, {table, table + deferral.table_size}, shards, deferral});
  rows_ = std::max(rows_, deferral.first_row + shards * deferral.rows / deferral.per_shards + 1);
  return std::ssize(stages_) >= deferral.depth;
}

void DeferredLaunches::Stage::run(int64_t first_row, int64_t end_row) const {
  const auto shard_at = [&](int64_t row) {
    return std::clamp<int64_t>((row - deferral.first_row) * deferral.per_shards / deferral.rows, 0, shards);
  };
  if (shard_at(first_row) < shard_at(end_row)) kernel(table.data(), shard_at(first_row), shard_at(end_row));
}

void DeferredLaunches::run_block(int64_t block) const {
  const int64_t lag = stages_[0].deferral.lag, tile = stages_[0].deferral.tile;
  const bool is_last = block + 1 == blocks_;
  for (int64_t front = edge(block); front < edge(block + 1) + is_last * lag * std::ssize(stages_); front += tile) {
    for (int64_t k = 0; k < std::ssize(stages_); ++k) {
      const int64_t lowest = block == 0 ? 0 : edge(block) + k * lag, end = is_last ? rows_ : edge(block + 1) - k * lag;
      stages_[k].run(std::max(front - k * lag, lowest), std::min(front + tile - k * lag, end));
    }
  }
}

void DeferredLaunches::run_seam(int64_t block) const {
  const int64_t lag = stages_[0].deferral.lag;
  for (int64_t k = 1; k < std::ssize(stages_); ++k)
    stages_[k].run(edge(block + 1) - k * lag, edge(block + 1) + k * lag);
}

void DeferredLaunches::run(Team& team, int threads) {
  if (stages_.empty()) return;
  // Two seams must not meet.
  blocks_ = std::clamp<int64_t>(rows_ / (2 * std::ssize(stages_) * stages_[0].deferral.lag + 1), 1, threads);
  void* const self[] = {this};
  const KernelFunction blocks = [](void* const* table, int64_t begin, int64_t end) {
    while (begin < end) static_cast<DeferredLaunches*>(table[0])->run_block(begin++);
  };
  const KernelFunction seams = [](void* const* table, int64_t begin, int64_t end) {
    while (begin < end) static_cast<DeferredLaunches*>(table[0])->run_seam(begin++);
  };
  team.share(blocks, self, blocks_, static_cast<int>(blocks_));
  team.share(seams, self, blocks_ - 1, static_cast<int>(blocks_) - 1);
  stages_.clear();
  rows_ = 0;
}

}  // namespace tx::runtime
