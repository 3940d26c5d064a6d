// A whole computation at the level of buffers: control flow around launches of kernels.
#pragma once

#include <optional>
#include <variant>

#include "kernel/kernel.h"
#include "layout/transfers.h"
#include "runtime/guards.h"

namespace tx::kernel {

using BufferId = int;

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
};

// How a value lies in a buffer, in elements.
struct Place {
  BufferId buffer;
  Ints strides;
  int64_t offset = 0;
};

struct Statement;
using Block = std::vector<Statement>;

struct Launch {
  int kernel;
  std::vector<BufferId> buffers;  // by slot; the first is written
  bool is_inlined = false;
  int64_t shared_cycles = 0;  // sets how many threads take part; 0 keeps it on one
};

// Between steps, each buffer of the ring takes over the memory of the next, so that no data moves. After the
// loop, the first `carries` have their contents in their own memory again. A further one is scratch.
struct Rotation {
  std::vector<BufferId> ring;
  int carries;
};

struct Loop {
  Block condition;
  BufferId flag;  // a bool, valid after `condition`
  Block body;
  std::vector<Rotation> rotations;
  std::vector<BufferId> carries;  // they hold their contents from step to step, even if nothing writes them first
};

struct Branch {
  BufferId flag;
  Block on_true, on_false;
};

// Ends the run unless the flag holds.
struct Check {
  BufferId flag, detail;
  int64_t handler;
};

struct HostCall {
  std::vector<BufferId> buffers;  // dense operands, then results
  int64_t handler;
  std::string name;
};

// A product of [batch..., m, k] and [batch..., k, n] by ATen.
struct MatrixProduct {
  Place left, right;
  BufferId result;
  Type left_type;
  int64_t columns;
};

// The graph's `aten`.
struct AtenCall {
  std::vector<BufferId> buffers;  // the result, then the operands, all dense
  std::string name;
  Ints description;
};

// The graph's `order`, which the runtime carries out.
struct Ordering {
  BufferId keys, positions;
  Type keys_type;
  int64_t count;  // of positions in a row
  bool is_falling;
};

// Stores a plain tensor in the layout of `type`.
struct Tile {
  BufferId stored;
  Place plain;
  Type type;
};

struct StreamInput {
  BufferId source;
  int64_t offset;  // in elements
  layout::Arrangement arrangement;
  Streaming streaming;
  BufferId storage = 0;
};

// For each piece, the runtime carries out the transfers of every input and calls a variant for each of its parts.
// The inputs are cut alike. See layout::Parts.
struct StreamedLaunch {
  std::vector<StreamInput> inputs;
  BufferId position = 0;
  std::vector<Launch> variants;
  bool is_collapsed = false;
  bool is_serial = false;  // different cores write the same elements
};

// Gives a buffer in Space::Heap its memory: aligned to 64 bytes, and with 64 to spare after the last element.
struct Allocate {
  BufferId buffer;
  BufferId elements;  // an int64 scalar
};

// What has not been freed when the run ends is freed then.
struct Free {
  BufferId buffer;
};

// In the checking mode, has the runtime look at the arena. See runtime/guards.h.
struct Inspect {
  mutable int64_t moment = 0;  // the planner sets it
};

struct Statement : std::variant<Launch, Loop, Branch, Check, HostCall, MatrixProduct, AtenCall, Ordering, Tile,
                                StreamedLaunch, Allocate, Free, Inspect> {
  using variant::variant;
};

struct Program {
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;  // all different
  Block body;
  int64_t arena_bytes = 0;
  int64_t guard_bytes = 0;  // on each side of a temporary
  std::vector<runtime::GuardedBuffer> guarded;
};

// For std::visit.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
void match(const Statement& statement, Cases... cases) {
  std::visit(Overloaded<Cases...>{cases...}, static_cast<const Statement::variant&>(statement));
}

}  // namespace tx::kernel
