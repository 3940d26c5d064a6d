// Carries out the moves between layouts, on the threads.
#pragma once

#include "layout/tiling.h"
#include "runtime/thread_pool.h"

namespace tx::runtime {

void tile(const layout::Tiling& tiling, const void* plain, void* stored, Team& team, int threads);
void untile(const layout::Tiling& tiling, const void* stored, void* plain, Team& team, int threads);

// What a slot of a streamed kernel holds, unless it is the number of a stream.
inline constexpr int64_t kSharedSlot = -1, kPositionSlot = -2;

// See loop::describe. A stream stops early if `services->poll` says so.
void run_tile(void* const* buffers, const int64_t* description, Team& team, int threads);
void run_stream(void* const* buffers, const int64_t* description, Team& team, int threads, Services* services);

// The sums of the fields of all transfers that this process has carried out. They wrap around.
struct TransferTotals {
  uint64_t count, source, destination, bytes;
};
TransferTotals transfer_totals();

// Lets large memory that is yet to be touched be faulted in huge pages, which is several times as fast.
void prefer_huge_pages(void* memory, int64_t bytes);

}  // namespace tx::runtime
