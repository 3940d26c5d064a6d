// Computes one element, or one vector of elements, of a graph value inside a kernel. This is where fusion
// happens: whatever has no place in memory is computed from its operands, and views only change the index.
#pragma once

#include "ir/graph.h"
#include "loop/builder.h"
#include "loop/program.h"
#include "lower/schedule.h"

namespace tx::loop {

// What the evaluators of one kernel share.
struct KernelContext {
  const ValueMap<Place>& places;
  FunctionBuilder builder;
  std::vector<BufferId> buffers;  // by slot

  // An index that some load or computation depends on.
  struct Access {
    Index index;
    Purpose use;
    DType dtype = DType::Int64;
    Size unmasked;  // if set, there is no mask while the index is in [0, unmasked)
    Slot slot = 0;  // of a load or a store
  };
  // Set for a trial run, whose only purpose is to see how memory is walked.
  std::vector<Access>* accesses = nullptr;

  int slot_of(BufferId buffer);
  void record_access(Access access) const;
};

Index address_in(const Place& place, const Indices& indices);

// The indices into `from` that name the same element as `indices` into `to`. Needs only_splits(from, to).
Indices before_split(const Shape& from, const Shape& to, const Indices& indices);

class Evaluator {
 public:
  Evaluator(KernelContext& context, Lanes lanes)
      : context_(context), builder_(context.builder), lanes_(lanes), mask_(lanes.mask) {}

  Reg evaluate(const Value& value, const Indices& indices);
  // An int64 value as an index in [0, highest]. It is read at as many leading indices as it has dimensions.
  Index evaluate_index(const Value& value, const Indices& indices, const Size& highest, bool is_in_bounds = false);
  // Gives `node` this result wherever it is met.
  void assume(const Node* node, Reg result) { assumed_ = {node, result}; }
  // Says that the loops around keep `index` below `limit`, so a window of that length needs no mask.
  void assume_below(const Index& index, const Value& limit) { below_.emplace_back(index, limit); }

 private:
  Reg compute(const Node& node, const Indices& indices);
  Indices source_indices(const Node& view, const Indices& indices);
  // An element of a value that lies at `starts` in a larger one, and whether it is inside. kNone: never, and always.
  struct Placed {
    Reg element = kNone, inside = kNone;
  };
  Placed place(const Value& part, const Shape& whole, const Sizes& starts, Indices indices);
  Reg pad(const Node& node, const Indices& indices);
  Reg concat(const Node& node, const Indices& indices);
  Reg window(const Node& node, Indices indices);
  void narrow(Reg& mask, Reg holds);

  KernelContext& context_;
  FunctionBuilder& builder_;
  Lanes lanes_;
  Reg mask_;  // the lanes that lie inside every pad and window around the current value
  std::vector<std::pair<Index, Value>> below_;
  std::pair<const Node*, Reg> assumed_{nullptr, kNone};
  std::map<std::tuple<const Node*, Indices, Reg>, Reg> known_;
};

}  // namespace tx::loop
