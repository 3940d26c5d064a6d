#include "lower/piecewise.h"

#include <algorithm>

namespace tx::loop {
namespace {

// Nothing if a box of the node's result needs something other than a box of its operands.
std::optional<LoopDims> dims_of_operands(const Node& node, const LoopDims& dims) {
  if (is_elementwise(node.op) || node.op == Op::Copy) return dims;
  if (node.operands.empty()) return std::nullopt;
  const Shape &source = node.operands[0].shape(), &shape = node.type().shape;
  LoopDims inner(source.size(), -1);
  if (node.op == Op::Broadcast) {
    for (size_t dim = 0; dim < source.size(); ++dim) inner[dim] = dims[node.as<attr::Broadcast>().dims[dim]];
  } else if (node.op == Op::Transpose) {
    for (size_t dim = 0; dim < source.size(); ++dim) inner[node.as<attr::Transpose>().dims[dim]] = dims[dim];
  } else if (node.op == Op::Reshape && without_unit_dims(source) == without_unit_dims(shape)) {
    for (size_t dim = 0, next = 0; dim < source.size(); ++dim) {
      if (source[dim] == 1) continue;
      while (shape[next] == 1) ++next;
      inner[dim] = dims[next++];
    }
  } else {
    return std::nullopt;
  }
  return inner;
}

class Restricter {
 public:
  Restricter(Builder& builder, const LoopBox& box, const ValueMap<Value>& pieces, const ValueMap<Place>& places)
      : builder_(builder), box_(box), pieces_(pieces), places_(places) {}

  Value part_of(const Value& value, const LoopDims& dims) {
    if (const auto piece = pieces_.find(value); piece != pieces_.end()) return piece->second;
    Value& part = parts_[{value.node.get(), value.index, dims}];
    if (!part.node) part = reads_piece(value) ? rebuilt(*value.node, dims) : sliced(value, dims);
    return part;
  }

 private:
  bool reads_piece(const Value& value) {
    if (pieces_.contains(value)) return true;
    if (places_.contains(value) || value.op() == Op::Pull) return false;
    if (const auto known = reads_piece_.find(value); known != reads_piece_.end()) return known->second;
    const bool reads = std::ranges::any_of(value.node->operands, [&](const Value& x) { return reads_piece(x); });
    return reads_piece_[value] = reads;
  }

  Shape shape_at(const LoopDims& dims) const {
    Shape shape;
    for (const int64_t dim : dims) shape.push_back(dim < 0 ? Size(1) : box_.extents[dim]);
    return shape;
  }

  Value rebuilt(const Node& node, const LoopDims& dims) {
    const LoopDims inner = dims_of_operands(node, dims).value();
    Values operands;
    for (const Value& operand : node.operands) operands.push_back(part_of(operand, inner));
    Attributes attributes = node.attributes;
    if (Shape* const shape = declared_shape(attributes)) *shape = shape_at(dims);
    return builder_.emit(node.op, std::move(operands), std::move(attributes));
  }

  Value sliced(const Value& value, const LoopDims& dims) {
    if (shape_at(dims) == value.shape()) return value;
    Values operands = {value};
    for (const int64_t dim : dims) {
      operands.push_back(dim >= 0 && box_.origins[dim].node ? box_.origins[dim] : builder_.constant(0, DType::Int64));
    }
    return builder_.emit<Op::DynamicSlice>(std::move(operands), {.shape = shape_at(dims)});
  }

  Builder& builder_;
  const LoopBox& box_;
  const ValueMap<Value>& pieces_;
  const ValueMap<Place>& places_;
  std::map<std::tuple<const Node*, int, LoopDims>, Value> parts_;
  ValueMap<bool> reads_piece_;
};

}  // namespace

StreamReads::StreamReads(const Value& root, const ValueMap<Place>& places) : places_(places) {
  visit(root, count_up(root.type().rank()));
}

void StreamReads::visit(const Value& value, const std::optional<LoopDims>& dims) {
  if (places_.contains(value) || !seen_.emplace(value.node.get(), dims).second) return;
  if (value.op() != Op::Pull) {
    const std::optional<LoopDims> inner = dims ? dims_of_operands(*value.node, *dims) : std::nullopt;
    for (const Value& operand : value.node->operands) visit(operand, inner);
  } else if (const auto earlier = std::ranges::find(reads_, value, &Read::pull); earlier != reads_.end()) {
    earlier->dims.reset();
  } else {
    reads_.push_back({value, dims});
  }
}

Value restrict_to(Builder& builder, const Value& root, const LoopBox& box, const ValueMap<Value>& pieces,
                  const ValueMap<Place>& places) {
  return Restricter(builder, box, pieces, places).part_of(root, count_up(root.type().rank()));
}

}  // namespace tx::loop
