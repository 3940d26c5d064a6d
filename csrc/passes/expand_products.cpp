#include <algorithm>

#include "ir/rewriter.h"
#include "passes/passes.h"

namespace tx {
namespace {

// Generated code keeps a tile in registers but does not block for the cache. That wins while one side is
// thin or the whole product is small.
constexpr int64_t kThinExtent = 32;
constexpr int64_t kSmallProduct = 1 << 22;
// A dot product this long pays for summing across the lanes of a vector at its end.
constexpr int64_t kLongDot = 64;
// A smaller matrix stays in the first-level cache however it is laid out.
constexpr int64_t kPanelledBytes = 32 << 10;

// Whether neighbours along `dim` are neighbours in memory, as far as the views before `value` show.
bool is_contiguous_along(const Value& value, int64_t dim) {
  const Attributes& attributes = value.node->attributes;
  switch (value.op()) {
    case Op::Transpose: return is_contiguous_along(value.operand(0), attributes.dims[dim]);
    case Op::Slice: return attributes.steps[dim] == 1 && is_contiguous_along(value.operand(0), dim);
    case Op::Window:
    case Op::DynamicSlice: return is_contiguous_along(value.operand(0), dim);
    case Op::Parameter:
      if (!attributes.steps.empty()) return attributes.steps[dim] == 1;
      [[fallthrough]];
    default: return dense_strides(value.shape())[dim] == 1;
  }
}

// ATen would multiply the padding too.
bool has_varying_size(const Value& value) {
  const bool is_moved = value.op() == Op::Transpose || value.op() == Op::Reshape || value.op() == Op::Broadcast;
  return value.op() == Op::Window || (is_moved && has_varying_size(value.operand(0)));
}

class ProductExpander : public Rewriter {
 public:
  explicit ProductExpander(const Target& target) : target_(target) {}

 private:
  Value rewrite(const Node& node, Values operands) override {
    if (node.op != Op::Dot) return Rewriter::rewrite(node, std::move(operands));
    const Shape& shape = node.type().shape;
    const int64_t rows = shape.end()[-2], columns = shape.back(), depth = operands[0].shape().back();
    if (is_float(node.type().dtype) && std::min(rows, columns) > kThinExtent &&
        rows * columns * depth > kSmallProduct && std::ranges::none_of(operands, has_varying_size)) {
      return Rewriter::rewrite(node, std::move(operands));
    }
    // Vectors run along the columns, so a matrix times a vector is turned around.
    const Value product = columns == 1 && rows > 1
                              ? expand(transposed(operands[1]), transposed(operands[0]), is_invariant(operands[0]))
                              : expand(operands[0], operands[1], is_invariant(operands[1]));
    return builder_.emit(Op::Reshape, {product}, {.shape = shape});
  }

  bool is_invariant(const Value& value) const {
    return !enclosing_.empty() && enclosing_.back()->op == Op::While && value.node->depth < builder_.depth();
  }

  Value transposed(const Value& value) {
    Ints dims = count_up(value.type().rank());
    std::swap(dims.end()[-1], dims.end()[-2]);
    return builder_.emit(Op::Transpose, {value}, {.dims = dims});
  }

  Value expand(const Value& left, Value right, bool right_is_invariant) {
    const int64_t last = right.type().rank() - 1;
    const int64_t rows = left.shape()[last - 1], depth = left.shape()[last], columns = right.shape()[last];
    const bool by_columns = columns == 1 || is_contiguous_along(right, last);
    const bool by_dots = !by_columns && depth >= kLongDot && (rows == 1 || !right_is_invariant);
    if (right_is_invariant && !by_dots && last == 1 && right.type().bytes() > kPanelledBytes) {
      if (const int64_t width = panel_width(right.type(), rows)) return over_panels(left, right, width);
    }
    if (!by_columns && !by_dots && (right_is_invariant || rows > 2)) right = builder_.emit(Op::Copy, {right});

    Shape space = left.shape();
    space.push_back(columns);
    Ints right_dims = count_up(last - 1);
    right_dims.insert(right_dims.end(), {last, last + 1});
    return sum_of_products(space, left, count_up(last + 1), right, right_dims, last);
  }

  // The columns of one register tile, or 0 if no such width divides the matrix.
  int64_t panel_width(const Type& right, int64_t rows) const {
    const int64_t lanes = target_.vector_bytes / size_of(right.dtype);
    const int64_t accumulators = target_.vector_registers * 3 / 4;
    for (int64_t vectors = std::clamp<int64_t>(accumulators / rows, 3, 8); vectors >= 2; --vectors) {
      if (right.shape[1] % (vectors * lanes) == 0) return vectors * lanes;
    }
    return 0;
  }

  // Each panel of columns is stored whole, so the kernel reads the matrix from start to end.
  Value over_panels(const Value& left, const Value& right, int64_t width) {
    const int64_t rows = left.shape()[0], depth = left.shape()[1], panels = right.shape()[1] / width;
    Value packed = builder_.emit(Op::Reshape, {right}, {.shape = {depth, panels, width}});
    packed = builder_.emit(Op::Copy, {builder_.emit(Op::Transpose, {packed}, {.dims = {1, 0, 2}})});
    return sum_of_products({rows, panels, depth, width}, left, {0, 2}, packed, {1, 2, 3}, 2);
  }

  Value sum_of_products(const Shape& space, const Value& left, const Ints& left_dims, const Value& right,
                        const Ints& right_dims, int64_t summed_dim) {
    const Value terms =
        builder_.emit(Op::Mul, {builder_.emit(Op::Broadcast, {left}, {.shape = space, .dims = left_dims}),
                                builder_.emit(Op::Broadcast, {right}, {.shape = space, .dims = right_dims})});
    return builder_.emit(Op::Reduce, {terms}, {.dims = {summed_dim}, .combiner = Op::Add});
  }

  const Target target_;
};

}  // namespace

Computation expand_products(const Computation& computation, const Target& target) {
  return ProductExpander(target).run(computation);
}

}  // namespace tx
