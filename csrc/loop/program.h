// A whole computation in the loop IR.
#pragma once

#include "ir/cost_model.h"
#include "loop/function.h"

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
  Size offset;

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
  // The caller's pointer to the values of the symbols. Further symbols name these formulas, each over those before it.
  int64_t symbol_count = 0, symbols_position = 0;
  Sizes formulas;
  Size arena_bytes;
  int64_t guard_bytes = 0;  // on each side of a temporary
  Sizes guarded;            // the words of a runtime::GuardedBuffer for each
};

// Whether a kernel keeps a buffer of its own on the stack, after so many bytes of others.
inline bool fits_on_stack(const Type& type, int64_t taken) {
  return !type.shape.is_symbolic() && taken + type.bytes() <= 4 * cost::kMostStackBytes;
}

inline bool needs_heap(const Program& program) {
  return std::ranges::any_of(program.kernels, [&](const Function& kernel) {
    std::vector<Type> own = kernel.locals;
    for (const auto& [slot, buffer] : kernel.own_slots) own.push_back(program.buffers[buffer].type);
    int64_t taken = 0;
    return !std::ranges::all_of(
        own, [&](const Type& type) { return fits_on_stack(type, taken) && (taken += type.bytes(), true); });
  });
}

}  // namespace tx::loop
