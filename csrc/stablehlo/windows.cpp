#include "stablehlo/windows.h"

namespace tx::stablehlo {
namespace {

Value integer(Builder& builder, const Size& size) { return builder.integer(size); }

Value spread(Builder& builder, const Value& scalar, const Shape& shape) {
  return builder.emit<Op::Broadcast>({scalar}, {.shape = shape});
}

Value positions(Builder& builder, const Shape& shape, int64_t dim) {
  return builder.emit<Op::Iota>({}, {.shape = shape, .dim = dim});
}

Value padded(Builder& builder, const Value& x, int64_t dim, const Size& before, const Size& after) {
  attr::Pad attributes{.shape = x.shape(), .starts = Ints(x.type().rank(), 0)};
  attributes.shape[dim] += before + after;
  attributes.starts[dim] = before;
  return builder.emit(Op::Pad, {x, builder.constant(0, x.dtype())}, attributes);
}

Value strided_read(Builder& builder, const Value& x, const Values& starts, const Shape& shape, const Ints& steps) {
  Shape spans = shape;
  for (size_t dim = 0; dim < shape.size(); ++dim) spans[dim] = (shape[dim] - 1) * steps[dim] + 1;
  Values operands = {x};
  operands.insert(operands.end(), starts.begin(), starts.end());
  const Value covered = builder.emit<Op::DynamicSlice>(operands, {.shape = spans});
  if (spans == shape) return covered;
  return builder.emit<Op::Slice>({covered}, {.shape = shape, .starts = Ints(shape.size(), 0), .steps = steps});
}

// `count` elements along `dim`. None may be past the end.
Value read_along(Builder& builder, const Value& x, int64_t dim, const Value& start, const Size& count, int64_t step) {
  Values starts(x.type().rank(), integer(builder, 0));
  Shape shape = x.shape();
  Ints steps(shape.size(), 1);
  starts[dim] = start, shape[dim] = count, steps[dim] = step;
  return strided_read(builder, x, starts, shape, steps);
}

}  // namespace

Value padded_window(Builder& builder, const Node& window, const Values& operands) {
  const auto& attributes = window.as<attr::Window>();
  const Shape& shape = attributes.shape;
  const size_t count = attributes.dims.size();
  Value result = operands[0];
  for (size_t k = 0; k < count; ++k) {
    const int64_t dim = attributes.dims[k], step = attributes.steps[k];
    const Value& start = operands[2 + k];
    // A slice that would pass the end is moved back, so the end is moved first.
    const bool is_prefix = uniform_constant(start) == 0;
    if (!is_prefix) result = padded(builder, result, dim, 0, (shape[dim] - 1) * step);
    if (result.shape()[dim] != shape[dim]) result = read_along(builder, result, dim, start, shape[dim], step);
  }
  for (size_t k = 0; k < count; ++k) {
    const Value is_inside = builder.emit(
        Op::Lt, {positions(builder, shape, attributes.dims[k]), spread(builder, operands[2 + count + k], shape)});
    result = builder.emit(Op::Select, {is_inside, result, spread(builder, operands[1], shape)});
  }
  return result;
}

Value padded_update(Builder& builder, const Node& update, const Values& operands) {
  const Ints &dims = update.as<attr::Update>().dims, steps = update.as<attr::Update>().steps;
  const Shape &whole = update.type().shape, shape = operands[1].shape();
  Value target = operands[0], part = operands[1], is_written;
  Values starts(operands.begin() + 2, operands.end() - dims.size());
  for (size_t k = 0; k < dims.size(); ++k) {
    const int64_t dim = dims[k];
    Value position = positions(builder, shape, dim);
    if (steps[dim] > 1) {
      target = padded(builder, target, dim, 0, (shape[dim] - 1) * steps[dim]);
    } else if (uniform_constant(starts[dim]) != 0) {
      // Where the box would pass the end it starts earlier, and the update moves along inside it. So the target,
      // which may be far larger, is not copied.
      const Value start = builder.emit(Op::Min, {starts[dim], integer(builder, whole[dim] - shape[dim])});
      const Value shift = builder.emit(Op::Sub, {starts[dim], start});
      part = read_along(builder, padded(builder, part, dim, shape[dim], 0), dim,
                        builder.emit(Op::Sub, {integer(builder, shape[dim]), shift}), shape[dim], 1);
      position = builder.emit(Op::Sub, {position, spread(builder, shift, shape)});
      starts[dim] = start;
    }
    const Value& length = operands[operands.size() - dims.size() + k];
    const Value is_inside =
        builder.emit(Op::And, {builder.emit(Op::Le, {spread(builder, integer(builder, 0), shape), position}),
                               builder.emit(Op::Lt, {position, spread(builder, length, shape)})});
    is_written = k == 0 ? is_inside : builder.emit(Op::And, {is_written, is_inside});
  }
  Values updated = {target,
                    builder.emit(Op::Select, {is_written, part, strided_read(builder, target, starts, shape, steps)})};
  updated.insert(updated.end(), starts.begin(), starts.end());
  const Value result = builder.emit<Op::UpdateSlice>(updated, {.steps = steps});
  if (result.shape() == whole) return result;
  return builder.emit<Op::Slice>({result},
                                 {.shape = whole, .starts = Ints(whole.size(), 0), .steps = Ints(whole.size(), 1)});
}

}  // namespace tx::stablehlo
