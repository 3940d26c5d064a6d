#pragma once

#include <span>

#include "runtime/abi.h"

namespace tx::runtime {

// What a running program needs from its caller. Any of these may throw, which ends the run.
class Host {
 public:
  virtual ~Host() = default;
  virtual void check_interrupts() = 0;
  virtual void report_failed_check(int64_t handler, int64_t detail) = 0;
  virtual void call(int64_t handler, std::span<void* const> buffers) = 0;
};

// Runs a program to its end, or throws what the host threw. Throws std::bad_alloc if memory runs out.
// `checks_memory` guards the arena as a whole, and what the program allocates as it goes. See guards.h.
void run(Entry entry, void* const* pointers, int64_t arena_bytes, bool checks_memory, Host& host);

}  // namespace tx::runtime
