// Each primitive for many lanes at once. A batched value has the lanes as a new first dimension.
#pragma once

#include "ir/builder.h"

namespace tx::batching {

struct Operand {
  Value value;
  bool is_batched = false;
};
using Operands = std::vector<Operand>;

class Rules {
 public:
  Rules(Builder& builder, Size lanes) : builder_(builder), lanes_(std::move(lanes)) {}

  // The batched result of a node without regions or effects. Nothing if it has no rule, and must run lane by lane.
  std::optional<Value> apply(const Node& node, const Operands& operands);

  Value spread(const Operand& operand);
  // `mask` has one bool for each lane.
  Value choose(const Value& mask, const Value& on_true, const Value& on_false);
  // Over the lanes. That of a product is one larger product.
  Value sum(const Value& value, int depth = 0);

  Shape with_lanes(Shape shape) const;

 private:
  Value fill(const Value& scalars, const Shape& shape);
  Value iota(const Shape& shape, int64_t dim);
  Value times(const Value& value, const Size& factor);
  Value reshape(const Value& value, const Shape& shape);
  Value transpose(const Value& value, const Ints& dims);
  Values with_zero_start(Values front, const Operands& operands, size_t first);
  Values positions(const Shape& whole, const Shape& part, const Sizes& steps, const Operands& starts);
  Value gather_elements(const Operand& source, Values indices);

  Value dot(const Operand& left, const Operand& right);
  Value pad(const Node& node, const Operands& operands);
  Value window(const Node& node, const Operands& operands);
  Value update_window(const Node& node, const Operands& operands);
  Value indexed(const Node& node, const Operands& operands);
  std::optional<Value> kernel(const Node& node, const Operands& operands);

  Builder& builder_;
  const Size lanes_;
};

}  // namespace tx::batching
