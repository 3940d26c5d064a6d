#include "runtime/heap.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <new>

#include "ir/error.h"
#include "ir/type.h"

namespace tx::runtime {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kSpareBytes = 64;

}  // namespace

Heap::~Heap() {
  for (void* memory : held_) std::free(memory);
}

void* Heap::allocate(int64_t elements, int64_t element_bytes) {
  if (elements > (std::numeric_limits<int64_t>::max() - kSpareBytes - kAlignment) / element_bytes) {
    throw std::bad_alloc();
  }
  const int64_t bytes = round_up(std::max<int64_t>(elements, 0) * element_bytes + kSpareBytes, kAlignment);
  const std::lock_guard lock(mutex_);
  // The entry comes first, so that nothing can fail while the memory has no owner.
  void*& memory = held_.emplace_back();
  memory = std::aligned_alloc(kAlignment, bytes);
  if (!memory) throw std::bad_alloc();
  return memory;
}

void Heap::release(void* memory) {
  const std::lock_guard lock(mutex_);
  // The newest usually goes first.
  const auto entry = std::find(held_.rbegin(), held_.rend(), memory);
  TX_ASSERT(entry != held_.rend(), "a program freed memory that it does not hold");
  held_.erase(std::next(entry).base());
  std::free(memory);
}

}  // namespace tx::runtime
