#include <algorithm>

#include "ir/cost_model.h"
#include "ir/rewriter.h"
#include "layout/ops.h"
#include "transforms/passes.h"

namespace tx {
namespace {

// Whether neighbours along `dim` are neighbours in memory, as far as the views before `value` show.
bool is_contiguous_along(const Value& value, int64_t dim) {
  switch (value.op()) {
    case Op::Transpose: return is_contiguous_along(value.operand(0), value.as<attr::Transpose>().dims[dim]);
    case Op::Slice: return value.as<attr::Slice>().steps[dim] == 1 && is_contiguous_along(value.operand(0), dim);
    case Op::Convert:
    case Op::Window:
    case Op::ViewLayout:
    case Op::StreamLayout:
    case Op::DynamicSlice: return is_contiguous_along(value.operand(0), dim);
    case Op::Parameter:
      if (!value.as<attr::Parameter>().strides.empty()) return value.as<attr::Parameter>().strides[dim] == 1;
      [[fallthrough]];
    default: return dense_strides(value.shape())[dim] == 1;
  }
}

// ATen would multiply the padding too.
bool has_varying_size(const Value& value) {
  const Op op = value.op();
  const bool keeps_padding = op == Op::Transpose || op == Op::Reshape || op == Op::Broadcast || op == Op::Convert;
  return op == Op::Window || (keeps_padding && has_varying_size(value.operand(0)));
}

class ProductExpander : public Rewriter {
 public:
  ProductExpander(const Computation& computation, const Target& target) : target_(target) {
    for_each_node(computation.body, [&](const NodePtr& node) { is_l1_taken_ |= layout::takes_local_memory(*node); });
  }

 private:
  Value rewrite(const Node& node, Values operands) override {
    if (node.op != Op::Dot) return Rewriter::rewrite(node, std::move(operands));
    const Shape& shape = node.type().shape;
    const int64_t rows = shape.end()[-2].usual(), columns = shape.back().usual(),
                  depth = operands[0].shape().back().usual();
    const bool is_fixed = !shape.is_symbolic() && !operands[0].shape().is_symbolic();
    // Whatever the other sizes turn out to be, a matrix that fits the cache is read from there.
    const bool stays_in_cache =
        !is_fixed && operands[1].type().usual_bytes() / product(Shape(shape.begin(), shape.end() - 2)).usual() <=
                         cost::kSecondCacheBytes / 2;
    const bool is_large = is_float(node.type().dtype) && std::min(rows, columns) > cost::kThinExtent &&
                          1.0 * rows * columns * depth > cost::kSmallProduct && !stays_in_cache &&
                          std::ranges::none_of(operands, has_varying_size) &&
                          std::ranges::none_of(operands, layout::is_streamed);
    if (is_large && !target_.is_standalone) {
      if (shape.size() == 2 && is_fixed) {
        if (const std::optional<Value> product = blocked_product(operands[0], operands[1])) return *product;
      }
      return Rewriter::rewrite(node, std::move(operands));
    }
    // Vectors run along the columns, so a matrix times a vector is turned around.
    const Value product = columns == 1 && rows > 1
                              ? expand(transposed(operands[1]), transposed(operands[0]), is_invariant(operands[0]))
                              : expand(operands[0], operands[1], is_large || is_invariant(operands[1]));
    return builder_.emit<Op::Reshape>({product}, {.shape = shape});
  }

  bool is_invariant(const Value& value) const {
    return !enclosing_.empty() && enclosing_.back()->op == Op::While && value.node->depth < builder_.depth();
  }

  Value transposed(const Value& value) {
    Ints dims = count_up(value.type().rank());
    std::swap(dims.end()[-1], dims.end()[-2]);
    return builder_.emit<Op::Transpose>({value}, {.dims = dims});
  }

  // A right operand that is read many times is worth laying out first.
  Value expand(const Value& left, Value right, bool is_reused) {
    const int64_t last = right.type().rank() - 1;
    const int64_t rows = left.shape()[last - 1].usual(), depth = left.shape()[last].usual(),
                  columns = right.shape()[last].usual();
    const bool by_columns = columns == 1 || is_contiguous_along(right, last);
    const bool by_dots = !by_columns && depth >= cost::kLongDot && (rows == 1 || !is_reused);
    // A stream must reach the kernel as it is.
    const bool may_move = !by_dots && !layout::is_streamed(right);
    const bool is_wide = right.type().usual_bytes() > cost::kFirstCacheBytes && columns > lanes_of(right.dtype());
    const bool is_worth_packing = is_wide || (!by_columns && right.type().usual_bytes() > cost::kCopiedBytes);
    if (may_move && is_reused && last == 1 && is_worth_packing && !has_varying_size(right) &&
        !right.shape().is_symbolic()) {
      // Each panel of columns is stored whole, so the kernel reads the matrix from start to end.
      right = layout::typed_as(builder_, right, {.tile = {depth, is_wide ? panel_width(right.type(), rows) : columns}});
    } else if (may_move && !by_columns && (is_reused || rows > 2)) {
      right = builder_.emit(Op::Copy, {right});
    }

    Shape space = left.shape();
    space.push_back(right.shape()[last]);
    Ints right_dims = count_up(last - 1);
    right_dims.insert(right_dims.end(), {last, last + 1});
    return sum_of_products(space, left, count_up(last + 1), right, right_dims, last);
  }

  int64_t lanes_of(DType dtype) const { return std::max(target_.vector_bytes / size_of(dtype), 1); }

  // The columns of one register tile. A width that divides the matrix leaves no narrow panel at its end.
  int64_t panel_width(const Type& right, int64_t rows) const {
    const int64_t lanes = lanes_of(right.dtype);
    const int64_t widest = std::clamp<int64_t>(target_.vector_registers * 3 / 4 / rows, 3, 8);
    for (int64_t vectors = widest; vectors >= 2; --vectors) {
      if (ceil_div(right.shape[1], lanes) % vectors == 0) return vectors * lanes;
    }
    return std::min(widest * lanes, round_up(right.shape[1], lanes));
  }

  // A few rows times a large, transposed matrix is turned around, which moves less than packing that matrix would.
  std::optional<Value> blocked_product(const Value& left, const Value& right) {
    const int64_t rows = left.shape()[0], depth = left.shape()[1], columns = right.shape()[1];
    if (is_invariant(right) || !is_contiguous_along(right, 0) || 2 * rows * (depth + columns) > depth * columns) {
      return over_streamed_panels(left, right);
    }
    const std::optional<Value> turned = over_streamed_panels(transposed(right), transposed(left));
    return turned ? std::optional(transposed(*turned)) : std::nullopt;
  }

  // Each core takes a block of columns. It pulls them through its local memory some rows at a time, and every row of
  // the left operand passes over them while they are there. Nothing if local memory is too small for that, or if
  // the result is so small that moving the panels would cost more than it saves.
  std::optional<Value> over_streamed_panels(Value left, const Value& right) {
    const Type& type = right.type();
    const int64_t depth = type.shape[0], width = target_.vector_registers / 8 * lanes_of(type.dtype);
    const int64_t blocks = ceil_div(type.shape[1], cost::kPanelsPerCore * width),
                  cores = blocks > 1 ? round_up(blocks, 2) : 1;
    const int64_t columns = round_up(ceil_div(type.shape[1], cores), width);
    // Two slots in half of it: the rest is for the rows of the left operand and of the result.
    const int64_t deepest = std::min(cost::kDeepestPanel, target_.local_bytes / 4 / (columns * size_of(type.dtype)));
    if (deepest < cost::kShallowestPanel || type.shape[1] < width ||
        left.shape()[0] * type.shape[1] < cost::kSmallResult)
      return std::nullopt;
    const Ints panel = {ceil_div(depth, ceil_div(depth, deepest)), width};

    const Value packed = layout::typed_as(builder_, right, {.grid = {1, cores}, .tile = panel});
    const Layout storage{.tile = panel, .memory = is_l1_taken_ ? MemorySpace::Dram : MemorySpace::Local};
    const layout::Change stream =
        layout::stream_of(packed.type(), {{type.dtype, {2 * panel[0], columns}, shared(storage)}});
    layout::verify(stream, target_.local_bytes);
    if (!is_contiguous_along(left, 1)) left = builder_.emit(Op::Copy, {left});
    return sum_of_products({left.shape()[0], depth, type.shape[1]}, left, {0, 1},
                           layout::emit(builder_, packed, stream), {1, 2}, 1);
  }

  Value sum_of_products(const Shape& space, const Value& left, const Ints& left_dims, const Value& right,
                        const Ints& right_dims, int64_t summed_dim) {
    const Value terms =
        builder_.emit(Op::Mul, {builder_.emit<Op::Broadcast>({left}, {.shape = space, .dims = left_dims}),
                                builder_.emit<Op::Broadcast>({right}, {.shape = space, .dims = right_dims})});
    return builder_.emit<Op::Reduce>({terms}, {.dims = {summed_dim}, .combiner = Op::Add});
  }

  const Target target_;
  bool is_l1_taken_ = false;  // by the user's own layouts, which must not fail for the sake of ours
};

}  // namespace

Computation expand_products(const Computation& computation, const Target& target) {
  return ProductExpander(computation, target).run(computation);
}

}  // namespace tx
