// Builds a new graph from an old one, node by node. As it stands it copies; a subclass changes some nodes.
#pragma once

#include "ir/builder.h"

namespace tx {

class Rewriter {
 public:
  virtual ~Rewriter() = default;
  Computation run(const Computation& computation);

 protected:
  // The replacement of a node without regions or effects, given its operands' replacements.
  virtual Value rewrite(const Node& node, Values operands);
  virtual Values rewrite_effect(const Node& node, Values operands);
  virtual Values rewrite_loop(const Node& node);
  virtual Values rewrite_cond(const Node& node);
  virtual Values rewrite_composite(const Node& node);
  virtual Location location_of(const Node& node) const { return node.location; }

  // A copy of a composite with its first `count` regions.
  Values copy_composite(const Node& node, size_t count);
  // The results of one of a composite's regions, written in its place.
  Values inline_composite(const Node& node, const Region& region);

  // The outermost region.
  Region rewrite_body(const Region& region);
  // A region of `owner`, giving the replacements of `results`.
  Region rewrite_region(const Node& owner, const Region& region, const Values& results);
  void rewrite_nodes(const Region& region);

  const Value& replacement(const Value& value) const;
  Values replacements(const Values& values) const;
  // Those of what a loop's carries start from.
  Values initial_carries(const Node& loop) const;
  // The first of `values` replace the arguments of a loop or a composite.
  void bind_arguments(const Node& node, const Values& values);

  // For a loop that is about to be made.
  Values arguments_like(const Values& values);
  Value word(const Size& number) { return builder_.integer(number); }

  Builder builder_;
  ValueMap<Value> replacements_;        // one that is set before its node is reached stays
  std::vector<const Node*> enclosing_;  // the old loops and conds around the current node, outermost first
};

}  // namespace tx
