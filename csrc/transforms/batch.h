// vmap: from what one lane computes to the same for all lanes.
#pragma once

#include "transforms/batch_rules.h"
#include "transforms/replay.h"

namespace tx::batching {

// One lane's nodes are recorded beside the others, from leaves that stand for its operands. Those that do not depend on
// such a leaf are shared by all lanes, and stay as they are.
//
// In a loop or a branch whose test differs between lanes, a mask tells the lanes that are there. The others compute
// too, but change nothing and have no effect.
class Batch {
 public:
  explicit Batch(Size lanes) : lanes_(std::move(lanes)) {}

  void bind(const Value& leaf, const Value& batched);

  // Emits the batched form of `results` and `effects`. Nodes that an earlier call has met are not emitted again, so a
  // backward pass reads the values of the forward one. Returns those of `successors` that the lanes share.
  gradient::Substitutions run(Builder& builder, const Values& results, const std::vector<NodePtr>& effects,
                              const gradient::Substitutions& successors);

  // For a value that `run` has met.
  Operand operand_for(const Value& value) const;
  Value sum(Builder& builder, const Value& batched) const { return Rules(builder, lanes_).sum(batched); }

 private:
  const Size lanes_;
  ValueMap<Operand> known_;
  ValueSet seen_;
  uint64_t first_stamp_ = UINT64_MAX;
};

}  // namespace tx::batching
