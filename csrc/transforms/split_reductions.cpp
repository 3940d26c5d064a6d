#include <algorithm>

#include "ir/cost_model.h"
#include "ir/rewriter.h"
#include "ir/type_rules.h"
#include "transforms/limits.h"
#include "transforms/passes.h"

namespace tx {
namespace {

// Terms that end early are divided block-cyclically, so that the parts stay equal wherever they end.
constexpr int64_t kCyclicParts = 4, kBlockLength = 16;

class ReductionSplitter : public Rewriter {
 public:
  explicit ReductionSplitter(const Computation& computation) : limits_(computation) {}

 private:
  Value rewrite(const Node& node, Values operands) override {
    if (node.op != Op::Reduce || operands[0].shape().is_symbolic() ||
        operands[0].type().usual_elements() < cost::kManyTerms || node.type().usual_elements() > cost::kFewResults) {
      return Rewriter::rewrite(node, std::move(operands));
    }
    const Shape& shape = operands[0].shape();
    // The outermost that is long enough, so that a thread's parts are those that it has written.
    const auto found = std::ranges::find_if(node.as<attr::Reduce>().dims,
                                            [&](int64_t dim) { return shape[dim] >= 16 * cost::kReductionParts; });
    const bool has_outer_results =
        found != node.as<attr::Reduce>().dims.end() && product({shape.begin(), shape.begin() + *found}) >= 8;
    if (found == node.as<attr::Reduce>().dims.end() || has_outer_results)
      return Rewriter::rewrite(node, std::move(operands));

    if (const Limits& limits = limits_.of_terms(node); !limits.empty()) {
      const bool can_be_cyclic =
          node.as<attr::Reduce>().dims.size() == 1 && *found + 1 < std::ssize(shape) && limits_.of(node).empty();
      return can_be_cyclic ? block_cyclic(node, operands[0], replacement(limits[*found]))
                           : Rewriter::rewrite(node, operands);
    }
    if (!limits_.of(node).empty()) return Rewriter::rewrite(node, std::move(operands));

    const int64_t dim = *found, unit = dim + 1 == std::ssize(shape) ? 16 : 1;
    const int64_t length = shape[dim] / cost::kReductionParts / unit * unit, covered = cost::kReductionParts * length;
    attr::Reduce partial = node.as<attr::Reduce>();
    for (int64_t& reduced : partial.dims) reduced += reduced >= dim;
    const int64_t position = dim - std::ranges::count_if(partial.dims, [&](int64_t reduced) { return reduced < dim; });
    const Value parts =
        builder_.emit(Op::Reduce, {part_of(operands[0], dim, 0, {cost::kReductionParts, length})}, partial);
    const Value total = builder_.emit<Op::Reduce>({parts}, {.dims = {position}, .combiner = partial.combiner});
    if (covered == shape[dim]) return total;
    const Value rest = part_of(operands[0], dim, covered, {shape[dim] - covered});
    return builder_.emit(partial.combiner, {total, builder_.emit(Op::Reduce, {rest}, node.attributes)});
  }

  Value block_cyclic(const Node& node, const Value& terms, const Value& length) {
    const int64_t dim = node.as<attr::Reduce>().dims[0], extent = terms.shape()[dim],
                  round = kCyclicParts * kBlockLength;
    const Op combiner = node.as<attr::Reduce>().combiner;
    const auto integer = [&](int64_t number) { return builder_.constant(number, DType::Int64); };
    const Value begun = builder_.emit(Op::Div, {builder_.emit(Op::Add, {length, integer(round - 1)}), integer(round)});
    const Value rounds = builder_.emit(Op::Min, {begun, integer(extent / round)});
    const Value identity = builder_.constant(identity_of(combiner, terms.dtype()), terms.dtype());
    const auto ended = [&](const Value& whole) {
      const Value blocks = part_of(whole, dim, 0, {extent / round, kCyclicParts, kBlockLength}, true);
      return builder_.emit<Op::Window>({blocks, identity, integer(0), rounds},
                                       {.shape = blocks.shape(), .dims = {dim}, .steps = {1}});
    };
    const bool is_product = terms.op() == Op::Mul && combiner == Op::Add;
    const Value blocks =
        is_product ? builder_.emit(Op::Mul, {ended(terms.operand(0)), ended(terms.operand(1))}) : ended(terms);
    const Value parts = builder_.emit<Op::Reduce>({blocks}, {.dims = {dim, dim + 2}, .combiner = combiner});
    const Value total = builder_.emit(Op::Reduce, {parts}, node.attributes);
    if (extent % round == 0) return total;
    const Value rest = part_of(terms, dim, extent / round * round, {extent % round});
    return builder_.emit(combiner, {total, builder_.emit(Op::Reduce, {rest}, node.attributes)});
  }

  // From `start` along `dim`, which becomes `extents`. A product stays outermost, where it joins the sum.
  Value part_of(const Value& terms, int64_t dim, int64_t start, const Shape& extents, bool is_factor = false) {
    if (terms.op() == Op::Mul && !is_factor && terms.operand(0).op() == Op::Broadcast) {
      return builder_.emit(Op::Mul, {part_of(terms.operand(0), dim, start, extents, true),
                                     part_of(terms.operand(1), dim, start, extents, true)});
    }
    attr::Slice slice{
        .shape = terms.shape(), .starts = Ints(terms.type().rank(), 0), .steps = Ints(terms.type().rank(), 1)};
    slice.shape[dim] = product(extents);
    slice.starts[dim] = start;
    Shape shape = slice.shape;
    shape.insert(shape.erase(shape.begin() + dim), extents.begin(), extents.end());
    return builder_.emit<Op::Reshape>({builder_.emit(Op::Slice, {terms}, slice)}, {.shape = shape});
  }

  const LimitAnalysis limits_;
};

}  // namespace

Computation split_reductions(const Computation& computation) {
  // The pieces of a stream are found along a whole dimension.
  bool has_own_division = false;
  for_each_node(computation.body,
                [&](const NodePtr& node) { has_own_division |= node->op == Op::StreamLayout || node->op == Op::Pull; });
  return has_own_division ? computation : ReductionSplitter(computation).run(computation);
}

}  // namespace tx
