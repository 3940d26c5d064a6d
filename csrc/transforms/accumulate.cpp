#include "transforms/accumulate.h"

#include <algorithm>

namespace tx::gradient {
namespace {

bool is_rearranged(const Value& value) { return value.op() == Op::Reshape || value.op() == Op::Transpose; }

bool is_zero(const Value& value) {
  const bool is_view =
      is_rearranged(value) || value.op() == Op::Broadcast || value.op() == Op::Slice || value.op() == Op::DynamicSlice;
  return is_view ? is_zero(value.operand(0)) : value.op() == Op::Constant && value.as<attr::Constant>().bits == 0;
}

bool is_sparse(const Value& value) {
  if (is_rearranged(value)) return is_sparse(value.operand(0));
  const bool is_update = value.op() == Op::UpdateSlice || value.op() == Op::UpdateWindow ||
                         (value.op() == Op::Scatter && value.as<attr::Scatter>().combiner == Op::Add);
  return is_update && is_zero(value.operand(0));
}

// What `update` would overwrite in `whole`.
Value overwritten(Builder& builder, Value whole, const Node& update) {
  const Ints& dims = update.as<attr::Update>().dims;
  const Sizes& steps = update.as<attr::Update>().steps;
  const Shape& part = update.operands[1].shape();
  const Value zero = builder.constant(0, DType::Int64);
  Values starts = {whole};
  Shape spans, counts;
  Ints fixed_steps;
  for (int64_t dim = 0; dim < std::ssize(part); ++dim) {
    const bool varies = contains(dims, dim);
    starts.push_back(varies ? zero : update.operands[2 + dim]);
    counts.push_back(varies ? whole.shape()[dim] : part[dim]);
    fixed_steps.push_back(varies ? Size(1) : steps[dim]);
    spans.push_back((counts.back() - 1) * fixed_steps.back() + 1);
  }
  whole = builder.emit<Op::DynamicSlice>(starts, {.shape = spans});
  whole = builder.emit<Op::Slice>({whole}, {.shape = counts, .starts = Ints(part.size(), 0), .steps = fixed_steps});
  if (dims.empty()) return whole;

  Values operands = {whole, builder.constant(0, whole.dtype())};
  attr::Window attributes{.shape = part, .dims = dims};
  for (const int64_t dim : dims) {
    operands.push_back(update.operands[2 + dim]);
    attributes.steps.push_back(steps[dim]);
  }
  operands.insert(operands.end(), update.operands.end() - dims.size(), update.operands.end());
  return builder.emit(Op::Window, operands, attributes);
}

Value add_sparse(Builder& builder, const Value& total, const Node& addend) {
  Values operands = addend.operands;
  if (addend.op == Op::Reshape) {
    const Value inner = builder.emit<Op::Reshape>({total}, {.shape = operands[0].shape()});
    operands[0] = add_sparse(builder, inner, *operands[0].node);
  } else if (addend.op == Op::Transpose) {
    const Ints& dims = addend.as<attr::Transpose>().dims;
    Ints inverse(dims.size());
    for (size_t dim = 0; dim < dims.size(); ++dim) inverse[dims[dim]] = dim;
    operands[0] = add_sparse(builder, builder.emit<Op::Transpose>({total}, {.dims = inverse}), *operands[0].node);
  } else {
    operands[0] = total;
    if (addend.op != Op::Scatter) operands[1] = accumulate(builder, overwritten(builder, total, addend), operands[1]);
  }
  return builder.emit(addend.op, std::move(operands), addend.attributes);
}

}  // namespace

Value accumulate(Builder& builder, const Value& total, const Value& addend) {
  if (is_zero(addend) || addend.type().elements() == 0) return total;
  if (is_zero(total)) return addend;
  if (is_sparse(addend)) return add_sparse(builder, total, *addend.node);
  if (is_sparse(total)) return add_sparse(builder, addend, *total.node);
  return builder.emit(Op::Add, {total, addend});
}

}  // namespace tx::gradient
