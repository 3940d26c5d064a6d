// A whole computation in the loop IR.
#pragma once

#include "loop/function.h"
#include "runtime/guards.h"

namespace tx::loop {

enum class Space : uint8_t {
  Caller,     // a parameter or an output; `offset` is its place in the table of pointers
  Arena,      // a temporary; the planner sets `offset`
  Registers,  // small enough for LLVM to keep out of memory
  Heap,       // exists from an Allocate to its Free; `type` is an upper bound
  Local,      // each thread has its own, at `offset` in its local memory, which the planner sets
};

struct Buffer {
  Space space;
  Type type;
  int64_t offset = 0;

  // What it takes on each core: a stream's storage, or one shard of a tensor in l1.
  int64_t local_bytes = 0;
  bool is_in_l1 = false;  // then those bytes count against the capacity
  std::string label;      // for the error if they do not fit
  bool is_sized = true;   // false if only the running program knows its shape

  bool is_temporary() const {
    return space != Space::Caller && space != Space::Local && (is_sized || space == Space::Heap);
  }
};

struct Program {
  std::vector<Buffer> buffers;
  std::vector<Function> kernels;
  Function entry;
  int64_t arena_bytes = 0;
  int64_t guard_bytes = 0;  // on each side of a temporary
  std::vector<runtime::GuardedBuffer> guarded;
};

}  // namespace tx::loop
