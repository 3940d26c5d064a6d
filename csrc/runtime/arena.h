#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <string>

namespace tx::runtime {

inline constexpr int64_t kPageBytes = 4 << 10;
inline constexpr int64_t kHugePageBytes = 2 << 20;

// Python sees a MemoryError with this text.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(int64_t bytes)
      : text_("there is not enough memory for the " + std::to_string(bytes) + " bytes of a program's temporaries") {}
  const char* what() const noexcept override { return text_.c_str(); }

 private:
  std::string text_;
};

// The memory for one run's temporaries. Each thread keeps its last arena, if that is of moderate size, so
// that a repeated call neither allocates nor faults pages in.
class Arena {
 public:
  explicit Arena(int64_t bytes);
  ~Arena();
  void* memory() const { return block_.memory.get(); }

  struct Block {
    std::unique_ptr<void, decltype(&std::free)> memory{nullptr, std::free};
    int64_t bytes = 0;
  };
  // The calling thread's.
  static Block& kept();

 private:
  Block block_;
};

}  // namespace tx::runtime
