#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "runtime/guards.h"

namespace tx::runtime {

// The memory that one run allocates as it goes. What is still held when the run ends, by an error or not, is
// freed with it. Any of the run's threads may use it.
class Heap {
 public:
  // In the checking mode a block is poisoned, and has guard zones that its release inspects.
  explicit Heap(bool checks_memory) : guard_bytes_(checks_memory ? kGuardBytes : 0) {}
  Heap(const Heap&) = delete;
  ~Heap();

  // Aligned to 64 bytes, with 64 more after the last element. Throws std::bad_alloc.
  void* allocate(int64_t elements, int64_t element_bytes);
  void release(void* memory);

 private:
  struct Block {
    char* start = nullptr;  // after its guard zone
    int64_t bytes = 0;
  };

  const int64_t guard_bytes_;
  std::mutex mutex_;
  std::vector<Block> held_;
};

}  // namespace tx::runtime
