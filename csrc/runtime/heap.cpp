#include "runtime/heap.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <new>

#include "ir/type.h"
#include "support/error.h"

namespace tx::runtime {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kSpareBytes = 64;
constexpr int64_t kMaxBytes = std::numeric_limits<int64_t>::max() / 2;
constexpr int64_t kGuardId = -2;

}  // namespace

Heap::~Heap() {
  for (const Block& block : held_) std::free(block.start ? block.start - guard_bytes_ : nullptr);
}

void* Heap::allocate(int64_t elements, int64_t element_bytes) {
  if (elements > kMaxBytes / element_bytes) throw std::bad_alloc();
  const int64_t bytes = std::max<int64_t>(elements, 0) * element_bytes + kSpareBytes;
  const std::lock_guard lock(mutex_);
  // The entry comes first, so that nothing can fail while the memory has no owner.
  Block& block = held_.emplace_back();
  void* const memory = std::aligned_alloc(kAlignment, round_up(bytes + 2 * guard_bytes_, kAlignment));
  if (!memory) throw std::bad_alloc();
  block = {static_cast<char*>(memory) + guard_bytes_, bytes};
  if (guard_bytes_) lay_guards(block.start, bytes, kGuardId);
  return block.start;
}

void Heap::release(void* memory) {
  const std::lock_guard lock(mutex_);
  // The newest usually goes first.
  const auto entry =
      std::find_if(held_.rbegin(), held_.rend(), [&](const Block& block) { return block.start == memory; });
  TX_ASSERT(entry != held_.rend(), "a program freed memory that it does not hold");
  const char* const side = guard_bytes_ ? broken_guard(entry->start, entry->bytes, kGuardId) : nullptr;
  TX_ASSERT(!side, "a write ", side, " a buffer on the heap was found");
  std::free(entry->start - guard_bytes_);
  held_.erase(std::next(entry).base());
}

}  // namespace tx::runtime
