// What generated code and the runtime know of each other. The code refers to no symbol of ours: it reaches
// the runtime through this table.
#pragma once

#include <cstdint>

namespace tx::runtime {

using KernelFunction = void (*)(void* const* slots, int64_t begin, int64_t end);

// Each returns 0, or 1 to end the run. A kernel may call poll, fail, undo_rotation, allocate and release, from any
// thread.
struct Services {
  // Runs the shards [0, count) of a kernel on as many threads as its estimated cycles are worth. A kernel returns
  // nothing, so this tells whether it has failed.
  int (*share)(Services*, KernelFunction, void* const* slots, int64_t count, int64_t cycles);
  // The same, but it may run later, together with further ones. See deferred_launches.h. A null kernel runs them all.
  int (*defer)(Services*, KernelFunction, void* const* slots, int64_t count, const int64_t* deferral);
  // Ends the run on Ctrl-C, or if another service has failed.
  int (*poll)(Services*);
  int (*fail)(Services*, int64_t handler, int64_t detail);
  int (*call)(Services*, int64_t handler, void* const* buffers, int64_t count);
  // `buffers`: result, left, right. `description`: dtype, rank, columns, left's shape, the two sets of
  // strides.
  int (*multiply)(Services*, void* const* buffers, const int64_t* description);
  // See the op table. `dtype` is a DType.
  int (*order)(Services*, const void* keys, int64_t* positions, int64_t dtype, int64_t rows, int64_t length,
               int64_t count, int64_t is_falling);
  // `table`: where the `count` buffers of a ring are now, then where each belongs. See loop::Rotation.
  int (*undo_rotation)(Services*, void** table, int64_t count, int64_t carries, int64_t bytes);
  // See loop::Allocate.
  int (*allocate)(Services*, void** memory, int64_t elements, int64_t element_bytes);
  int (*release)(Services*, void* memory);
  // `buffers`: the result, then the operands, all dense. `description`: see loop::describe_aten_call.
  int (*call_aten)(Services*, void* const* buffers, const int64_t* description);
  // See loop/describe_moves.h.
  int (*tile)(Services*, void* const* buffers, const int64_t* description);
  int (*stream)(Services*, void* const* buffers, const int64_t* description);
  // `buffers`: `count` of GuardedBuffer. See guards.h.
  int (*inspect)(Services*, void* arena, const void* buffers, int64_t count, int64_t moment);
};

using Entry = int (*)(void* const* pointers, void* arena, Services* services);
// A program with symbols has this too. Its last pointer is to their values.
using ArenaBytes = int64_t (*)(const int64_t* symbols);

}  // namespace tx::runtime
