#include "lower/evaluator.h"

#include <algorithm>

#include "lower/stored_address.h"
#include "support/error.h"

namespace tx::loop {

int KernelContext::slot_of(BufferId buffer) {
  const auto found = std::ranges::find(buffers, buffer);
  if (found != buffers.end()) return static_cast<int>(found - buffers.begin());
  buffers.push_back(buffer);
  return static_cast<int>(buffers.size()) - 1;
}

void KernelContext::record_access(Access access) const {
  if (accesses) accesses->push_back(std::move(access));
}

Index address_in(const Place& place, const Indices& indices) {
  Index address{place.offset};
  for (size_t dim = 0; dim < indices.size(); ++dim) address = address + indices[dim] * place.strides[dim];
  return address;
}

Indices before_split(const Shape& from, const Shape& to, const Indices& indices) {
  Indices merged;
  size_t next = 0;
  for (const Size& extent : from) {
    Index index;
    for (Size covered = 1; covered != extent; covered *= to[next++]) index = index * to[next] + indices[next];
    merged.push_back(index);
  }
  return merged;
}

Reg Evaluator::evaluate(const Value& value, const Indices& indices) {
  const Node& node = *value.node;
  if (&node == assumed_.first) return assumed_.second;
  if (node.op == Op::Constant) return builder_.constant(node.as<attr::Constant>().bits, value.dtype());
  if (node.op == Op::Size) return builder_.integer(node.as<attr::Formula>().size);
  if (const auto place = context_.places.find(value); place != context_.places.end()) {
    const Index address = address_in(place->second, indices);
    const Slot slot = context_.slot_of(place->second.buffer);
    context_.record_access({address, Purpose::Load, value.dtype(), 0, slot});
    return builder_.load(slot, value.dtype(), address, lanes_, mask_);
  }
  const std::tuple key{&node, indices, mask_};
  if (const auto known = known_.find(key); known != known_.end()) return known->second;
  return known_[key] = compute(node, indices);
}

Index Evaluator::evaluate_index(const Value& value, const Indices& indices, const Size& highest, bool is_in_bounds) {
  const Indices leading(indices.begin(), indices.begin() + value.type().rank());
  if (value.op() == Op::Iota && surely_at_most(value.shape()[value.as<attr::Iota>().dim], highest + 1)) {
    return leading[value.as<attr::Iota>().dim];
  }
  if (value.op() == Op::Size && (is_in_bounds || highest == value.as<attr::Formula>().size))
    return {value.as<attr::Formula>().size};
  for (const Index& index : leading) context_.record_access({index, Purpose::Gathered});
  return builder_.clamped(evaluate(value, leading), highest, is_in_bounds);
}

Reg Evaluator::compute(const Node& node, const Indices& indices) {
  if (is_elementwise(node.op)) {
    std::vector<Reg> operands;
    for (const Value& operand : node.operands) operands.push_back(evaluate(operand, indices));
    return builder_.apply(node.op, std::move(operands), node.type().dtype);
  }
  if (node.op == Op::Iota) {
    const Index& counted = indices[node.as<attr::Iota>().dim];
    context_.record_access({counted, Purpose::Counted});
    return builder_.value_of(counted, lanes_.count);
  }
  if (node.op == Op::Pad) return pad(node, indices);
  if (node.op == Op::Concat) return concat(node, indices);
  if (node.op == Op::Window) return window(node, indices);
  return evaluate(node.operands[0], source_indices(node, indices));
}

Indices Evaluator::source_indices(const Node& view, const Indices& indices) {
  const Shape& shape = view.operands[0].shape();
  Indices source(shape.size());
  switch (view.op) {
    case Op::Pull:
    case Op::Copy: return indices;
    case Op::FromRaw: return {stored_address(context_, view, indices, lanes_)};
    case Op::Reshape: return before_split(shape, view.type().shape, indices);
    case Op::Broadcast:
      for (size_t dim = 0; dim < shape.size(); ++dim) source[dim] = indices[view.as<attr::Broadcast>().dims[dim]];
      return source;
    case Op::Transpose:
      for (size_t dim = 0; dim < shape.size(); ++dim) source[view.as<attr::Transpose>().dims[dim]] = indices[dim];
      return source;
    case Op::Reverse:
      source = indices;
      for (const int64_t dim : view.as<attr::Reverse>().dims) source[dim] = indices[dim] * -1 + (shape[dim] - 1);
      return source;
    case Op::Slice:
      for (size_t dim = 0; dim < shape.size(); ++dim) {
        source[dim] = indices[dim] * view.as<attr::Slice>().steps[dim] + view.as<attr::Slice>().starts[dim];
      }
      return source;
    case Op::DynamicSlice:
      for (size_t dim = 0; dim < shape.size(); ++dim) {
        source[dim] = indices[dim] + evaluate_index(view.operands[1 + dim], {},
                                                    shape[dim] - view.as<attr::DynamicSlice>().shape[dim],
                                                    contains(view.as<attr::DynamicSlice>().in_bounds, dim));
      }
      return source;
    case Op::Gather: {
      size_t next = view.operands[1].shape().size();
      for (size_t dim = 0; dim < shape.size(); ++dim) {
        const size_t k = std::ranges::find(view.as<attr::Gather>().dims, dim) - view.as<attr::Gather>().dims.begin();
        source[dim] = k < view.as<attr::Gather>().dims.size()
                          ? evaluate_index(view.operands[1 + k], indices, shape[dim] - 1,
                                           contains(view.as<attr::Gather>().in_bounds, dim))
                          : indices[next++];
      }
      return source;
    }
    default: TX_ASSERT(false, name_of(view.op), " was given no buffer");
  }
}

void Evaluator::narrow(Reg& mask, Reg holds) { mask = mask == kNone ? holds : builder_.apply(Op::And, mask, holds); }

// Along the vector, lanes outside the operand are masked off. Along other dimensions the index is clamped.
Evaluator::Placed Evaluator::place(const Value& part, const Shape& whole, const Sizes& starts, Indices indices) {
  const Shape& shape = part.shape();
  const Reg outer_mask = mask_;
  Reg inside = kNone;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == whole[dim]) continue;
    Index& index = indices[dim] = indices[dim] + -starts[dim];
    context_.record_access({.index = index,
                            .use = Purpose::Counted,
                            .unmasked = 2 * shape[dim].usual() > whole[dim].usual() ? shape[dim] : Size()});
    if (context_.accesses) continue;

    const SizeRange range = builder_.range_of(index, lanes_.active).value_or(SizeRange{-1, shape[dim]});
    if (surely_less(range.highest, 0) || surely_at_most(shape[dim], range.lowest)) {
      mask_ = outer_mask;
      return {};
    }
    const bool may_be_before = !surely_at_most(0, range.lowest), may_be_after = !surely_less(range.highest, shape[dim]);
    if (!may_be_before && !may_be_after) continue;
    const Reg position = builder_.value_of(index, lanes_.count);
    Reg holds = kNone;
    if (may_be_before) narrow(holds, builder_.apply(Op::Le, {builder_.constant(0), position}, DType::Bool));
    if (may_be_after) {
      narrow(holds, builder_.apply(Op::Lt, {position, builder_.integer(shape[dim])}, DType::Bool));
    }
    narrow(inside, holds);
    if (builder_.at(position).lanes > 1) {
      narrow(mask_, holds);
    } else {
      index = builder_.clamped(position, shape[dim] - 1);
    }
  }
  const Reg element = evaluate(part, indices);
  mask_ = outer_mask;
  return {element, inside};
}

Reg Evaluator::pad(const Node& node, const Indices& indices) {
  const auto [element, inside] = place(node.operands[0], node.type().shape, node.as<attr::Pad>().starts, indices);
  const Reg fill = evaluate(node.operands[1], {});
  if (element == kNone) return fill;
  return inside == kNone ? element : builder_.apply(Op::Select, {inside, element, fill}, node.type().dtype);
}

Reg Evaluator::concat(const Node& node, const Indices& indices) {
  const int64_t dim = node.as<attr::Concat>().dim;
  Sizes starts(indices.size(), 0);
  Reg result = kNone;
  for (const Value& part : node.operands) {
    const auto [element, inside] = place(part, node.type().shape, starts, indices);
    starts[dim] += part.shape()[dim];
    if (element == kNone) continue;
    result = inside == kNone || result == kNone
                 ? element
                 : builder_.apply(Op::Select, {inside, element, result}, node.type().dtype);
  }
  // It is outside every part only where a mask around it discards it.
  return result == kNone ? builder_.constant(0, node.type().dtype) : result;
}

// As a pad, but the operand is not even read from the length on, where it may have no memory.
Reg Evaluator::window(const Node& node, Indices indices) {
  const Ints& dims = node.as<attr::Window>().dims;
  const Reg outer_mask = mask_;
  Reg inside = kNone;
  for (size_t k = 0; k < dims.size(); ++k) {
    Index& index = indices[dims[k]];
    const Value& length = node.operands[2 + dims.size() + k];
    const Size extent = node.operands[0].shape()[dims[k]];
    const Index start = evaluate_index(node.operands[2 + k], {}, extent - 1);
    if (std::ranges::find(below_, std::pair{index, length}) == below_.end()) {
      context_.record_access({index, Purpose::Counted});
      const Reg position = builder_.value_of(index, lanes_.count), end = evaluate(length, {});
      const Reg holds = builder_.apply(Op::Lt, {position, end}, DType::Bool);
      narrow(inside, holds);
      if (builder_.at(position).lanes > 1) {
        narrow(mask_, holds);
      } else if (!context_.accesses) {
        const Reg last = builder_.apply(Op::Sub, end, builder_.constant(1));
        index = builder_.clamped(builder_.apply(Op::Min, position, last), node.type().shape[dims[k]] - 1);
      }
    }
    index = index * node.as<attr::Window>().steps[k] + start;
  }
  const Reg element = evaluate(node.operands[0], indices);
  mask_ = outer_mask;
  if (inside == kNone) return element;
  return builder_.apply(Op::Select, {inside, element, evaluate(node.operands[1], {})}, node.type().dtype);
}

}  // namespace tx::loop
