#include "lower/storage_order.h"

#include <algorithm>
#include <utility>

namespace tx::loop {
namespace {

bool has_short_rows(const Type& type) {
  const Shape shape = without_unit_dims(type.shape);
  return shape.size() > 1 && shape.back().usual() * std::max(size_of(type.dtype), 4) <= cost::kShortRowBytes &&
         std::ranges::max_element(shape, {}, &Size::usual)->usual() >= cost::kLongColumn && type.usual_elements() > 0;
}

// Whether its kernel reads operands with any strides, and can write with any.
bool follows_strides(const Node& node) {
  switch (node.op) {
    case Op::Reshape: return only_splits(node.operands[0].shape(), node.type().shape);
    case Op::Broadcast:
    case Op::Transpose:
    case Op::Reverse:
    case Op::Slice:
    case Op::DynamicSlice:
    case Op::Pad:
    case Op::Gather:
    case Op::Reduce:
    case Op::Cumulative:
    case Op::Concat: return true;
    default: return is_elementwise(node.op);
  }
}

bool is_computed_whole(const Value& value) { return follows_strides(*value.node) && value.op() != Op::Reshape; }

}  // namespace

StorageOrder::StorageOrder(const Computation& computation) {
  for_each_node(computation.body, [&](const NodePtr& node) {
    const bool is_part =
        node->op == Op::Gather || node->op == Op::Window ||
        (node->op == Op::DynamicSlice && 4 * node->type().usual_elements() < node->operands[0].type().usual_elements());
    for (const Value* source = is_part ? &node->operands[0] : nullptr;
         source && read_in_parts_.insert(*source).second;) {
      source = kind_of(source->op()) == OpKind::View ? &source->operand(0) : nullptr;
    }
    for (size_t k = 0; k < node->operands.size(); ++k) {
      const Value& operand = node->operands[k];
      if (!has_short_rows(operand.type())) continue;
      const bool is_written_elsewhere = kind_of(node->op) == OpKind::Update && k > 0;
      if (!follows_strides(*node) && !is_written_elsewhere && node->op != Op::While) must_be_dense_.insert(operand);
    }
  });
  choose(computation.body, false);
}

void StorageOrder::choose(const Region& region, bool is_in_loop) {
  const auto can_be_soa = [&](const Value& value) {
    return has_short_rows(value.type()) && !must_be_dense_.contains(value);
  };
  for (const NodePtr& node : region.nodes) {
    if (node->op != Op::While) {
      if (is_in_loop && !node->types.empty() && is_computed_whole({node}) && can_be_soa({node})) soa_.insert({node});
      continue;
    }
    const Values& next = node->regions[1].results;
    for (const Region& inner : node->regions) choose(inner, true);
    for (size_t k = 0; k < next.size(); ++k) {
      const Value& computed =
          next[k].op() == Op::Reshape && follows_strides(*next[k].node) ? next[k].operand(0) : next[k];
      if (can_be_soa(node->arguments[k]) && (soa_.contains(computed) || computed.op() == Op::Argument)) {
        soa_.insert(node->arguments[k]);
      } else {
        soa_.erase(next[k]);
      }
    }
  }
}

Sizes StorageOrder::strides_of(const Value& value) const {
  return soa_.contains(value) ? soa_strides(value.shape()) : dense_strides(value.shape());
}

bool StorageOrder::is_worth_copying_to_soa(const Value& value) const {
  return has_short_rows(value.type()) && value.type().usual_bytes() <= cost::kLargestCopy &&
         !must_be_dense_.contains(value) && !read_in_parts_.contains(value);
}

Sizes soa_strides(const Shape& shape) {
  // Of two that are equally long, the later, as it would be in rows.
  const int64_t longest = shape.rend() - std::ranges::max_element(shape.rbegin(), shape.rend(), {}, &Size::usual) - 1;
  Sizes strides(shape.size(), 1);
  Size stride = shape[longest];
  for (int64_t dim = std::ssize(shape) - 1; dim >= 0; --dim) {
    if (dim != longest) strides[dim] = std::exchange(stride, stride * shape[dim]);
  }
  return strides;
}

bool lie_alike(const Shape& shape, const Sizes& strides, const Shape& other_shape, const Sizes& other_strides) {
  const auto moving = [](const Shape& extents, const Sizes& steps) {
    Sizes kept;
    for (size_t dim = 0; dim < extents.size(); ++dim) {
      if (extents[dim] != 1) kept.push_back(steps[dim]);
    }
    return kept;
  };
  return moving(shape, strides) == moving(other_shape, other_strides);
}

}  // namespace tx::loop
