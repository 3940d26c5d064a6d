#include "stablehlo/cpu_faults.h"

#include "ir/rewriter.h"

namespace tx::stablehlo {
namespace {

constexpr int64_t kLibraryElements = 4096;  // XLA computes a smaller reduction itself

bool is_extreme(Op op) { return op == Op::Max || op == Op::Min; }

class FaultAvoider : public Rewriter {
  Value rewrite(const Node& node, Values operands) override {
    if ((node.op == Op::And || node.op == Op::Or) && is_integer(node.type().dtype)) {
      for (Value& operand : operands) operand = builder_.emit(Op::Not, {operand});
      return builder_.emit(Op::Not, {builder_.emit(node.op == Op::And ? Op::Or : Op::And, operands)});
    }
    if (!is_float(node.type().dtype)) return Rewriter::rewrite(node, std::move(operands));
    if (is_extreme(node.op) && node.type().elements() > 1) {
      const Value &left = operands[0], &right = operands[1];
      const Value is_beyond = builder_.emit(Op::Lt, node.op == Op::Max ? Values{right, left} : operands);
      return builder_.emit(Op::Select, {builder_.emit(Op::Or, {is_beyond, is_nan(left)}), left, right});
    }
    const Value result = Rewriter::rewrite(node, operands);
    if (node.op != Op::Reduce || !is_extreme(node.attributes.combiner)) return result;
    if (operands[0].type().elements() < kLibraryElements || node.attributes.may_drop_nan) return result;
    // Only a NaN among the terms makes this NaN.
    const Value sum = builder_.emit(Op::Reduce, {builder_.emit(Op::Abs, operands)},
                                    {.dims = node.attributes.dims, .combiner = Op::Add});
    return builder_.emit(Op::Select, {is_nan(sum), sum, result});
  }

  Value is_nan(const Value& value) { return builder_.emit(Op::Ne, {value, value}); }
};

}  // namespace

Computation avoid_cpu_faults(const Computation& computation) { return FaultAvoider().run(computation); }

}  // namespace tx::stablehlo
