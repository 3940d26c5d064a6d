#include <algorithm>

#include "ir/rewriter.h"
#include "passes/passes.h"

namespace tx {
namespace {

constexpr int64_t kManyTerms = 96 << 10;
constexpr int64_t kFewResults = 128;  // one register tile can hold them all, so threads have nothing to divide
constexpr int64_t kParts = 16;

class ReductionSplitter : public Rewriter {
  Value rewrite(const Node& node, Values operands) override {
    if (node.op != Op::Reduce || operands[0].type().elements() < kManyTerms || node.type().elements() > kFewResults) {
      return Rewriter::rewrite(node, std::move(operands));
    }
    const Shape& shape = operands[0].shape();
    // The outermost that is long enough, so that a thread's parts are those that it has written.
    const auto found =
        std::ranges::find_if(node.attributes.dims, [&](int64_t dim) { return shape[dim] >= 16 * kParts; });
    const bool has_outer_results =
        found != node.attributes.dims.end() && product({shape.begin(), shape.begin() + *found}) >= 8;
    if (found == node.attributes.dims.end() || has_outer_results) return Rewriter::rewrite(node, std::move(operands));

    const int64_t dim = *found, unit = dim + 1 == std::ssize(shape) ? 16 : 1;
    const int64_t length = shape[dim] / kParts / unit * unit, covered = kParts * length;
    Attributes partial = node.attributes;
    for (int64_t& reduced : partial.dims) reduced += reduced >= dim;
    const int64_t position = dim - std::ranges::count_if(partial.dims, [&](int64_t reduced) { return reduced < dim; });
    const Value parts = builder_.emit(Op::Reduce, {part_of(operands[0], dim, 0, {kParts, length})}, partial);
    const Value total = builder_.emit(Op::Reduce, {parts}, {.dims = {position}, .combiner = partial.combiner});
    if (covered == shape[dim]) return total;
    const Value rest = part_of(operands[0], dim, covered, {shape[dim] - covered});
    return builder_.emit(partial.combiner, {total, builder_.emit(Op::Reduce, {rest}, node.attributes)});
  }

  // From `start` along `dim`, which becomes `extents`. A product stays outermost, where it joins the sum.
  Value part_of(const Value& terms, int64_t dim, int64_t start, const Shape& extents, bool is_factor = false) {
    if (terms.op() == Op::Mul && !is_factor && terms.operand(0).op() == Op::Broadcast) {
      return builder_.emit(Op::Mul, {part_of(terms.operand(0), dim, start, extents, true),
                                     part_of(terms.operand(1), dim, start, extents, true)});
    }
    Attributes slice{
        .shape = terms.shape(), .starts = Ints(terms.type().rank(), 0), .steps = Ints(terms.type().rank(), 1)};
    slice.shape[dim] = product(extents);
    slice.starts[dim] = start;
    Shape shape = slice.shape;
    shape.insert(shape.erase(shape.begin() + dim), extents.begin(), extents.end());
    return builder_.emit(Op::Reshape, {builder_.emit(Op::Slice, {terms}, slice)}, {.shape = shape});
  }
};

}  // namespace

Computation split_reductions(const Computation& computation) {
  // The end of a window, and the pieces of a stream, are found along a whole dimension.
  bool has_own_division = false;
  for_each_node(computation.body, [&](const NodePtr& node) {
    has_own_division |= node->op == Op::Window || node->op == Op::StreamLayout || node->op == Op::Pull;
  });
  return has_own_division ? computation : ReductionSplitter().run(computation);
}

}  // namespace tx
