#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

namespace tx::runtime {

// The memory that one run allocates as it goes. What is still held when the run ends, by an error or not, is
// freed with it. Any of the run's threads may use it.
class Heap {
 public:
  Heap() = default;
  Heap(const Heap&) = delete;
  ~Heap();

  // Aligned to 64 bytes, with 64 more after the last element. Throws std::bad_alloc.
  void* allocate(int64_t elements, int64_t element_bytes);
  void release(void* memory);

 private:
  std::mutex mutex_;
  std::vector<void*> held_;
};

}  // namespace tx::runtime
