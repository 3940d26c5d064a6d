// The one interface of to_layout, view_layout and stream_layout, and its verifier.
#pragma once

#include <optional>

#include "ir/layout.h"
#include "ir/op_table.h"

namespace tx::layout {

// What an op declares. The verifier goes by this, not by the op's name.
struct Effects {
  bool allocates;       // its result has memory of its own, which must fit
  bool aliases_source;  // a later write to either is seen in both, so the two have one dtype and memory
  bool writes_storage;  // its consumers overwrite the storage
};
Effects effects_of(Op op);

// One use of one of the three.
struct Change {
  Op op;
  Type source, result;
  std::optional<Streaming> streaming;  // of an op that writes storage
};

// Throws a RuleError that names both sides. `local_capacity` is in bytes, for each core.
void verify(const Change& change, int64_t local_capacity);

// The shape that is left of `pieces` when its shards along a grid axis are combined.
Ints reduced_shape(const Type& pieces, int64_t axis);

}  // namespace tx::layout
