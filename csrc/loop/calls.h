// What a function of the loop IR can call: its program's kernels, and the runtime.
#pragma once

#include <optional>
#include <variant>

#include "layout/transfers.h"
#include "runtime/deferred_launches.h"

namespace tx::loop {

// A buffer, as one function numbers it.
using Slot = int;
// A slot of the entry.
using BufferId = Slot;

// How a value lies in a buffer, in elements.
struct Place {
  BufferId buffer;
  Sizes strides;
  Size offset;
};

struct Launch {
  int kernel;
  std::vector<Slot> buffers;  // by the kernel's slots
  int64_t shared_cycles = 0;  // sets how many threads take part; 0 keeps it on one
  bool writes_all = false;    // otherwise only the first is written
  std::optional<runtime::Deferral> deferral;
};

// Only the entry makes the calls that follow.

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
  Size columns;
};

// The graph's `aten`.
struct AtenCall {
  std::vector<BufferId> buffers;  // the result, then the operands, all dense
  std::string name;
  Sizes description;
};

// The graph's `order`, which the runtime carries out.
struct Ordering {
  BufferId keys, positions;
  Type keys_type;
  Size count;  // of positions in a row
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

// In the checking mode, has the runtime look at the arena. See runtime/guards.h.
struct Inspect {
  mutable int64_t moment = 0;  // the planner sets it
};

using Call = std::variant<Launch, HostCall, MatrixProduct, AtenCall, Ordering, Tile, StreamedLaunch, Inspect>;

// For std::visit.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
void match(const Call& call, Cases... cases) {
  std::visit(Overloaded<Cases...>{cases...}, call);
}

}  // namespace tx::loop
