#include "transforms/batch_rules.h"

#include "ir/aten_arguments.h"

namespace tx::batching {
namespace {

constexpr int kDeepestSum = 12;

Ints shifted(Ints dims) {
  for (int64_t& dim : dims) ++dim;
  return dims;
}

template <class List>
List prepended(typename List::value_type first, List rest) {
  rest.insert(rest.begin(), std::move(first));
  return rest;
}

Operands from(const Operands& operands, size_t first) { return {operands.begin() + first, operands.end()}; }
bool any_batched(const Operands& operands) { return std::ranges::any_of(operands, &Operand::is_batched); }

}  // namespace

Shape Rules::with_lanes(Shape shape) const { return prepended(lanes_, std::move(shape)); }

Value Rules::spread(const Operand& operand) {
  const Value& value = operand.value;
  if (operand.is_batched) return value;
  const Shape shape = with_lanes(value.shape());
  if (value.op() == Op::Undefined) return builder_.emit<Op::Undefined>({}, {.shape = shape, .dtype = value.dtype()});
  return builder_.emit<Op::Broadcast>({value}, {.shape = shape, .dims = shifted(count_up(value.type().rank()))});
}

// One scalar, or one for each lane.
Value Rules::fill(const Value& scalars, const Shape& shape) {
  if (scalars.shape() == shape) return scalars;
  return builder_.emit<Op::Broadcast>({scalars}, {.shape = shape, .dims = count_up(scalars.type().rank())});
}

Value Rules::iota(const Shape& shape, int64_t dim) { return builder_.emit<Op::Iota>({}, {.shape = shape, .dim = dim}); }

Value Rules::times(const Value& value, const Size& factor) {
  return builder_.emit(Op::Mul, {value, fill(builder_.integer(factor), value.shape())});
}

Value Rules::reshape(const Value& value, const Shape& shape) {
  return builder_.emit<Op::Reshape>({value}, {.shape = shape});
}
Value Rules::transpose(const Value& value, const Ints& dims) {
  return builder_.emit<Op::Transpose>({value}, {.dims = dims});
}

Value Rules::choose(const Value& mask, const Value& on_true, const Value& on_false) {
  if (on_true == on_false) return on_true;
  // Only the part that an update changes is chosen, so that a step costs that part and not the whole.
  const Node& update = *on_true.node;
  const auto is_update_of_other = [&] {
    Value earlier = on_true;
    while (earlier.op() == Op::UpdateSlice && earlier != on_false) earlier = Value(earlier.operand(0));
    return earlier == on_false;
  };
  if (update.op == Op::UpdateSlice && update.as<attr::Update>().steps == Sizes(on_true.shape().size(), 1) &&
      update.operands[1].shape()[0] == lanes_ && is_update_of_other()) {
    Values operands = update.operands;
    operands[0] = choose(mask, operands[0], on_false);
    Values read = operands;
    read.erase(read.begin() + 1);
    operands[1] = choose(mask, operands[1], builder_.emit<Op::DynamicSlice>(read, {.shape = operands[1].shape()}));
    return builder_.emit(Op::UpdateSlice, operands, update.attributes);
  }
  return builder_.emit(Op::Select, {fill(mask, on_true.shape()), on_true, on_false});
}

Value Rules::sum(const Value& value, int depth) {
  const Node& node = *value.node;
  const Shape shape(value.shape().begin() + 1, value.shape().end());
  if (is_complex(value.dtype())) {
    return builder_.emit(Op::Complex, {sum(builder_.emit(Op::Real, {value})), sum(builder_.emit(Op::Imag, {value}))});
  }
  if (is_opaque(value.dtype())) {
    const Value wide = builder_.emit<Op::Convert>({value}, {.dtype = DType::Float32});
    return builder_.emit<Op::Convert>({sum(wide)}, {.dtype = value.dtype()});
  }
  const auto has_lanes = [&](const Value& operand) {
    return operand.type().rank() > 0 && operand.shape()[0] == lanes_;
  };
  const auto inner = [&](size_t k) { return sum(node.operands[k], depth + 1); };
  if (depth < kDeepestSum && !node.operands.empty() && has_lanes(node.operands[0])) {
    if (node.op == Op::Add) return builder_.emit(Op::Add, {inner(0), inner(1)});
    if (node.op == Op::Reshape) return reshape(inner(0), shape);
    if (node.op == Op::Transpose && node.as<attr::Transpose>().dims[0] == 0) {
      Ints dims(node.as<attr::Transpose>().dims.begin() + 1, node.as<attr::Transpose>().dims.end());
      for (int64_t& dim : dims) --dim;
      return transpose(inner(0), dims);
    }
    if (node.op == Op::Dot && shape.size() == 2) {
      const Size terms = lanes_ * node.operands[0].shape()[2];
      return builder_.emit(Op::Dot, {reshape(transpose(node.operands[0], {1, 0, 2}), {shape[0], terms}),
                                     reshape(node.operands[1], {terms, shape[1]})});
    }
  }
  return builder_.emit<Op::Reduce>({value}, {.dims = {0}, .combiner = Op::Add});
}

Values Rules::with_zero_start(Values front, const Operands& operands, size_t first) {
  front.push_back(builder_.integer(0));
  for (const Operand& operand : from(operands, first)) front.push_back(operand.value);
  return front;
}

// The index along each dimension of `whole`, for each lane's elements of a part whose starts are clamped to fit.
Values Rules::positions(const Shape& whole, const Shape& part, const Sizes& steps, const Operands& starts) {
  const Shape shape = with_lanes(part);
  Values indices;
  for (size_t dim = 0; dim < part.size(); ++dim) {
    const Value& start = starts[dim].value;
    const Value last = fill(builder_.integer(whole[dim] - (part[dim] - 1) * steps[dim] - 1), start.shape());
    const Value clamped =
        builder_.emit(Op::Max, {builder_.emit(Op::Min, {start, last}), fill(builder_.integer(0), start.shape())});
    indices.push_back(builder_.emit(Op::Add, {fill(clamped, shape), times(iota(shape, dim + 1), steps[dim])}));
  }
  return indices;
}

Value Rules::gather_elements(const Operand& source, Values indices) {
  if (source.is_batched) indices.insert(indices.begin(), iota(indices[0].shape(), 0));
  const Ints dims = count_up(std::ssize(indices));
  return builder_.emit<Op::Gather>(prepended(source.value, std::move(indices)), {.dims = dims});
}

// A matrix that all lanes share is multiplied once, with the lanes as more rows.
Value Rules::dot(const Operand& left, const Operand& right) {
  if (left.value.type().rank() != 2 && right.value.type().rank() != 2)
    return builder_.emit(Op::Dot, {spread(left), spread(right)});
  const Value rows = left.is_batched ? left.value : transpose(right.value, {0, 2, 1});
  const Value shared = left.is_batched ? right.value : transpose(left.value, {1, 0});
  const Shape& shape = rows.shape();
  const Value flat = builder_.emit(Op::Dot, {reshape(rows, {lanes_ * shape[1], shape[2]}), shared});
  const Value result = reshape(flat, {lanes_, shape[1], shared.shape()[1]});
  return left.is_batched ? result : transpose(result, {0, 2, 1});
}

Value Rules::pad(const Node& node, const Operands& operands) {
  const attr::Pad attributes{with_lanes(node.type().shape), prepended(0, node.as<attr::Pad>().starts)};
  const Value source = spread(operands[0]);
  if (!operands[1].is_batched) return builder_.emit(Op::Pad, {source, operands[1].value}, attributes);
  const Value is_inside = builder_.emit(
      Op::Pad, {fill(builder_.constant(1, DType::Bool), source.shape()), builder_.constant(0, DType::Bool)},
      attributes);
  const Value padded = builder_.emit(Op::Pad, {source, builder_.constant(0, source.dtype())}, attributes);
  return builder_.emit(Op::Select, {is_inside, padded, fill(operands[1].value, attributes.shape)});
}

Value Rules::window(const Node& node, const Operands& operands) {
  const auto& attributes = node.as<attr::Window>();
  const Shape shape = with_lanes(node.type().shape);
  if (!any_batched(from(operands, 1))) {
    Values values;
    for (const Operand& operand : operands) values.push_back(operand.value);
    return builder_.emit<Op::Window>(values,
                                     {.shape = shape, .dims = shifted(attributes.dims), .steps = attributes.steps});
  }
  Values indices;
  for (int64_t dim = 1; dim < std::ssize(shape); ++dim) indices.push_back(iota(shape, dim));
  Value is_inside = fill(builder_.constant(1, DType::Bool), shape);
  for (size_t k = 0, count = attributes.dims.size(); k < count; ++k) {
    Value& index = indices[attributes.dims[k]];
    is_inside =
        builder_.emit(Op::And, {is_inside, builder_.emit(Op::Lt, {index, fill(operands[2 + count + k].value, shape)})});
    index = builder_.emit(Op::Add, {fill(operands[2 + k].value, shape), times(index, attributes.steps[k])});
  }
  return builder_.emit(Op::Select, {is_inside, gather_elements(operands[0], indices), fill(operands[1].value, shape)});
}

// Each element of the whole looks up its place in the update.
Value Rules::update_window(const Node& node, const Operands& operands) {
  const auto& attributes = node.as<attr::Update>();
  const Shape shape = with_lanes(node.type().shape);
  const int64_t rank = node.type().rank();
  const auto everywhere = [&](const Size& number) { return fill(builder_.integer(number), shape); };
  Values indices;
  Value is_written = fill(builder_.constant(1, DType::Bool), shape);
  for (int64_t dim = 0; dim < rank; ++dim) {
    const size_t k = std::ranges::find(attributes.dims, dim) - attributes.dims.begin();
    const Value length = k < attributes.dims.size() ? fill(operands[2 + rank + k].value, shape)
                                                    : everywhere(node.operands[1].shape()[dim]);
    const Value distance = builder_.emit(Op::Sub, {iota(shape, dim + 1), fill(operands[2 + dim].value, shape)});
    const Size& step = attributes.steps[dim];
    indices.push_back(builder_.emit(Op::Div, {distance, everywhere(step)}));
    for (const Value& holds :
         {builder_.emit(Op::Le, {everywhere(0), distance}), builder_.emit(Op::Lt, {indices.back(), length}),
          builder_.emit(Op::Eq, {times(indices.back(), step), distance})})
      is_written = builder_.emit(Op::And, {is_written, holds});
  }
  return builder_.emit(Op::Select, {is_written, gather_elements(operands[1], indices), spread(operands[0])});
}

Value Rules::indexed(const Node& node, const Operands& operands) {
  const bool is_scatter = node.op == Op::Scatter;
  Attributes attributes = node.attributes;
  Values values;
  for (const Operand& operand : operands) values.push_back(spread(operand));
  if (is_scatter || operands[0].is_batched) {
    Ints& dims = is_scatter ? std::get<attr::Scatter>(attributes).dims : std::get<attr::Gather>(attributes).dims;
    dims = prepended(0, shifted(dims));
    values.insert(values.begin() + 1 + is_scatter, iota(values.back().shape(), 0));
  } else {
    values[0] = operands[0].value;
  }
  return builder_.emit(node.op, std::move(values), std::move(attributes));
}

std::optional<Value> Rules::kernel(const Node& node, const Operands& operands) {
  attr::Aten attributes = node.as<attr::Aten>();
  const Shape result = with_lanes(attributes.shape);
  const bool is_convolution = attributes.name == "aten::convolution" && !operands[1].is_batched;
  if (attributes.name == kFft || is_convolution) {
    Shape shape = node.operands[0].shape();
    shape[0] *= lanes_;
    attributes.shape[0] *= lanes_;
    Values values = {reshape(operands[0].value, shape)};
    if (is_convolution) values.push_back(operands[1].value);
    return reshape(builder_.emit(Op::Aten, std::move(values), std::move(attributes)), result);
  }
  // These take any leading dimensions. Several results lie end to end, each with all its lanes.
  const bool is_lu = attributes.name == "aten::linalg_lu_factor_ex",
             is_cholesky = attributes.name == "aten::linalg_cholesky_ex";
  if (!is_lu && !is_cholesky && attributes.name != "aten::linalg_lu_solve" &&
      attributes.name != "aten::linalg_solve_triangular")
    return std::nullopt;
  Values values;
  for (const Operand& operand : operands) values.push_back(spread(operand));
  const bool is_single = attributes.kept.size() == 1;
  attributes.shape = is_single ? result : Shape{product(result)};
  const Value whole = builder_.emit(Op::Aten, std::move(values), attributes);
  if (is_single) return whole;
  const Shape& matrices = node.operands[0].shape();
  const Size entries = product(matrices), count = product(Shape(matrices.begin(), matrices.end() - 2));
  Sizes sizes = {entries, count};
  if (is_lu) sizes.insert(sizes.begin() + 1, node.type().elements() - entries - count);
  Values parts;
  Size start;
  for (const Size& size : sizes) {
    const Value part = builder_.emit<Op::Slice>({whole}, {.shape = {lanes_ * size}, .starts = {start}, .steps = {1}});
    parts.push_back(reshape(part, {lanes_, size}));
    start += lanes_ * size;
  }
  return builder_.emit<Op::Concat>(std::move(parts), {.dim = 1});
}

std::optional<Value> Rules::apply(const Node& node, const Operands& operands) {
  const Shape shape = with_lanes(node.type().shape);
  if (product(shape) == 0) return fill(builder_.constant(0, node.type().dtype), shape);
  const auto on_all_lanes = [&](Attributes attributes) {
    Values values;
    for (const Operand& operand : operands) values.push_back(spread(operand));
    return builder_.emit(node.op, std::move(values), std::move(attributes));
  };
  switch (node.op) {
    case Op::Broadcast:
      return on_all_lanes(attr::Broadcast{shape, prepended(0, shifted(node.as<attr::Broadcast>().dims))});
    case Op::Transpose: return on_all_lanes(attr::Transpose{prepended(0, shifted(node.as<attr::Transpose>().dims))});
    case Op::Reverse: return on_all_lanes(attr::Reverse{shifted(node.as<attr::Reverse>().dims)});
    case Op::Reduce: {
      const auto& [dims, combiner, may_drop_nan] = node.as<attr::Reduce>();
      return on_all_lanes(attr::Reduce{shifted(dims), combiner, may_drop_nan});
    }
    case Op::Cumulative: {
      const auto& [dim, combiner] = node.as<attr::Cumulative>();
      return on_all_lanes(attr::Cumulative{dim + 1, combiner});
    }
    case Op::Concat: return on_all_lanes(attr::Concat{node.as<attr::Concat>().dim + 1});
    case Op::Slice: {
      const auto& own = node.as<attr::Slice>();
      return on_all_lanes(attr::Slice{shape, prepended(0, own.starts), prepended(1, own.steps)});
    }
    case Op::Reshape: return on_all_lanes(attr::Reshape{shape});
    case Op::Order: return on_all_lanes(attr::Order{shape, node.as<attr::Order>().is_descending});
    case Op::Copy: return on_all_lanes({});
    case Op::DynamicSlice:
      if (!any_batched(from(operands, 1)))
        return builder_.emit<Op::DynamicSlice>(with_zero_start({operands[0].value}, operands, 1), {.shape = shape});
      return gather_elements(operands[0], positions(node.operands[0].shape(), node.type().shape,
                                                    Sizes(node.type().shape.size(), 1), from(operands, 1)));
    case Op::UpdateSlice:
    case Op::UpdateWindow: {
      Values values = {spread(operands[0]), spread(operands[1])};
      if (!any_batched(from(operands, 2))) {
        return builder_.emit(node.op, with_zero_start(values, operands, 2),
                             attr::Update{.dims = shifted(node.as<attr::Update>().dims),
                                          .steps = prepended(1, node.as<attr::Update>().steps)});
      }
      if (node.operands[1].type().elements() == 0) return values[0];
      if (node.op == Op::UpdateWindow) return update_window(node, operands);
      values.push_back(iota(values[1].shape(), 0));
      for (const Value& index :
           positions(node.type().shape, node.operands[1].shape(), node.as<attr::Update>().steps, from(operands, 2)))
        values.push_back(index);
      return builder_.emit<Op::Scatter>(std::move(values), {.dims = count_up(std::ssize(shape))});
    }
    case Op::Window: return window(node, operands);
    case Op::Pad: return pad(node, operands);
    case Op::Gather:
    case Op::Scatter: return indexed(node, operands);
    case Op::Dot: return dot(operands[0], operands[1]);
    case Op::Aten: return kernel(node, operands);
    default: return is_elementwise(node.op) ? std::optional(on_all_lanes(node.attributes)) : std::nullopt;
  }
}

}  // namespace tx::batching
