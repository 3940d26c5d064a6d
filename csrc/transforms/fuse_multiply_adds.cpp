#include "ir/rewriter.h"
#include "transforms/passes.h"

namespace tx {
namespace {

class MultiplyAddFuser : public Rewriter {
 public:
  explicit MultiplyAddFuser(const Computation& computation) : uses_(count_uses(computation.body)) {}

 private:
  Value rewrite(const Node& node, Values operands) override {
    // A float64 scalar may stand for a Python float, whose last bit can decide how long a loop runs.
    const bool may_fuse = (node.op == Op::Add || node.op == Op::Sub) && is_float(node.type().dtype) &&
                          node.type() != Type{DType::Float64, {}} && !combines_two_products(node);
    for (int side = 1; may_fuse && side >= 0; --side) {
      const Value& product = node.operands[side];
      if (product.op() != Op::Mul || product.node->depth != node.depth || uses_.at(product) != 1) continue;
      Values terms = {operands[side].operand(0), operands[side].operand(1), operands[1 - side]};
      if (node.op == Op::Sub) {
        Value& negated = terms[side == 1 ? 0 : 2];
        negated = builder_.emit(Op::Neg, {negated});
      }
      return builder_.emit(Op::MulAdd, std::move(terms));
    }
    return Rewriter::rewrite(node, std::move(operands));
  }

  const ValueMap<int> uses_;
};

}  // namespace

Computation fuse_multiply_adds(const Computation& computation) {
  return MultiplyAddFuser(computation).run(computation);
}

}  // namespace tx
