// The only way to make nodes. Each is checked against its type rule as it is made.
#pragma once

#include "ir/graph.h"

namespace tx {

class Builder {
 public:
  Builder() : effects_(1) {}

  template <Op op>
  Value emit(Values operands, AttributesOf<op> attributes) {
    return emit(op, std::move(operands), std::move(attributes));
  }
  Value emit(Op op, Values operands, Attributes attributes = {});
  // The same, placed in an enclosing region.
  Value emit_at(int depth, Op op, Values operands, Attributes attributes);

  Value constant(Bits bits, DType dtype);
  Value integer(const Size& size);
  // A size that stands where a number of the user's would, and so is a parameter unless it is inlined.
  Value size_leaf(const Size& size, bool is_inlined);
  // `strides` say how memory holds a tensor; `bits` are the value of a scalar.
  Value data(const Type& type, Origin origin, Bits bits, Sizes strides, Payload payload);
  Value parameter(const Type& type, int64_t id, Sizes strides);
  NodePtr effect(Op op, Values operands, std::vector<Type> types, attr::Effect attributes, Payload payload);

  // A carry of a loop that is to be made in the region at `depth`.
  Value argument(const Type& type, int depth);
  void open_region();
  Region close_region(Values results);
  NodePtr loop(Values initial, Values arguments, Region cond, Region body, attr::Loop attributes = {});
  NodePtr cond(Value predicate, Region on_true, Region on_false);

  NodePtr composite(Values operands, attr::Composite attributes, Values arguments, std::vector<Region> regions);

  int depth() const { return static_cast<int>(effects_.size()) - 1; }
  int64_t size() const { return size_; }  // the nodes that it has made
  // Hands over the effects recorded so far in the innermost region.
  std::vector<NodePtr> take_effects();
  // Puts one of those back.
  void keep_effect(NodePtr node) { effects_.back().push_back(std::move(node)); }

  Location location;  // given to each new node

 private:
  std::shared_ptr<Node> start(Op op, Values operands, Attributes attributes, int depth);
  NodePtr finish_control(std::shared_ptr<Node> node, std::vector<Region> regions);

  std::vector<std::vector<NodePtr>> effects_;  // of each open region
  int64_t size_ = 0;
};

}  // namespace tx
