#include "runtime/arena.h"

#include <sys/mman.h>

#include <utility>

#include "ir/type.h"

namespace tx::runtime {
namespace {

constexpr int64_t kMaxKeptBytes = int64_t{256} << 20;

}  // namespace

Arena::Block& Arena::kept() {
  thread_local Block block;
  return block;
}

Arena::Arena(int64_t bytes) : block_(std::exchange(kept(), {})) {
  if (block_.bytes >= bytes) return;
  block_ = {};
  // A huge page is contiguous in the cache too, so buffers in it do not evict each other by chance.
  const int64_t page = bytes >= kHugePageBytes / 4 ? kHugePageBytes : kPageBytes;
  const int64_t rounded = round_up(bytes, page);
  block_.memory.reset(std::aligned_alloc(page, rounded));
  if (!block_.memory) throw OutOfMemory(bytes);
  block_.bytes = rounded;
#ifdef MADV_HUGEPAGE
  if (page == kHugePageBytes) madvise(block_.memory.get(), rounded, MADV_HUGEPAGE);
#endif
}

Arena::~Arena() {
  if (block_.bytes <= kMaxKeptBytes) kept() = std::move(block_);
}

}  // namespace tx::runtime
