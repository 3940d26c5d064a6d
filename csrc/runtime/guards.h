// The checking mode. Sanitizers cannot see into generated code, so the arena is inspected between its statements.
#pragma once

#include <cstdint>
#include <vector>

namespace tx::runtime {

inline constexpr int64_t kGuardBytes = 64;  // before and after each buffer: the widest vector

// A buffer of the arena, which is live over the moments [lower, upper).
struct GuardedBuffer {
  int64_t id, offset, bytes, lower, upper;
};

class Guards {
 public:
  // Throws InternalError if a guard zone has been written. Then poisons the buffers that are dead at `moment`, and
  // those that the next statement is the first to use, so that reading one gives NaN or -1.
  void inspect(void* arena, const GuardedBuffer* buffers, int64_t count, int64_t moment);

 private:
  std::vector<bool> is_guarded_;
};

}  // namespace tx::runtime
