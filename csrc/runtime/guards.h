// The checking mode. Sanitizers cannot see into generated code, so the arena is inspected between its statements.
#pragma once

#include <cstdint>
#include <vector>

namespace tx::runtime {

inline constexpr int64_t kGuardBytes = 64;  // before and after each buffer: the widest vector

// Poisons `bytes` at `start`, so that reading them gives NaN or -1, and fills a zone on each side. Each `id` has a zone
// of its own, or a copy that overran both of its buffers would go unseen.
void lay_guards(void* start, int64_t bytes, int64_t id);
// "before" or "after" if that zone has been written since, else null.
const char* broken_guard(const void* start, int64_t bytes, int64_t id);

// A buffer of the arena, which is live over the moments [lower, upper).
struct GuardedBuffer {
  int64_t id, offset, bytes, lower, upper;
};

class Guards {
 public:
  // Throws InternalError if a guard zone has been written. Then poisons the buffers that are dead at `moment`, and
  // those that the next statement is the first to use.
  void inspect(void* arena, const GuardedBuffer* buffers, int64_t count, int64_t moment);

 private:
  std::vector<bool> is_guarded_;
};

}  // namespace tx::runtime
