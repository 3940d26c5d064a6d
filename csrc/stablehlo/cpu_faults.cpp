#include "stablehlo/cpu_faults.h"

#include <limits>

#include "ir/rewriter.h"

namespace tx::stablehlo {
namespace {

constexpr int64_t kLibraryElements = 4096;  // XLA computes a smaller reduction itself

bool is_extreme(Op op) { return op == Op::Max || op == Op::Min; }

bool is_arithmetic(Op op) { return op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::Div || op == Op::Sqrt; }

class FaultAvoider : public Rewriter {
 public:
  explicit FaultAvoider(bool is_exact) : is_exact_(is_exact) {}

 private:
  Value rewrite(const Node& node, Values operands) override {
    if ((node.op == Op::And || node.op == Op::Or) && is_integer(node.type().dtype)) {
      for (Value& operand : operands) operand = builder_.emit(Op::Not, {operand});
      return builder_.emit(Op::Not, {builder_.emit(node.op == Op::And ? Op::Or : Op::And, operands)});
    }
    if (!is_float(node.type().dtype)) return Rewriter::rewrite(node, std::move(operands));
    if (node.op == Op::Convert && operands[0].dtype() == DType::Float16)
      return opaque(Rewriter::rewrite(node, operands));
    if (node.op == Op::Div && (is_exact_ || is_repeated(operands[1]))) {
      operands[1] = builder_.emit(Op::Select, {is_nan(operands[0]), operands[0], operands[1]});
    }
    // A float64 scalar may stand for a Python float, whose last bit can decide how long a loop runs.
    const bool is_number = node.type() == Type{DType::Float64, {}};
    if ((is_exact_ || is_number) && is_arithmetic(node.op)) return opaque(Rewriter::rewrite(node, std::move(operands)));
    if (combines_two_products(node)) {
      for (Value& operand : operands) operand = opaque(operand);
    }
    if (is_extreme(node.op) && node.type().usual_elements() > 1) {
      const Value &left = operands[0], &right = operands[1];
      const Value is_beyond = builder_.emit(Op::Lt, node.op == Op::Max ? Values{right, left} : operands);
      return builder_.emit(Op::Select, {builder_.emit(Op::Or, {is_beyond, is_nan(left)}), left, right});
    }
    const Value result = Rewriter::rewrite(node, operands);
    if (node.op != Op::Reduce || !is_extreme(node.as<attr::Reduce>().combiner)) return result;
    if (operands[0].type().elements() < kLibraryElements || node.as<attr::Reduce>().may_drop_nan) return result;
    // Only a NaN among the terms makes this NaN.
    const Value sum = builder_.emit<Op::Reduce>({builder_.emit(Op::Abs, operands)},
                                                {.dims = node.as<attr::Reduce>().dims, .combiner = Op::Add});
    return builder_.emit(Op::Select, {is_nan(sum), sum, result});
  }

  Value is_nan(const Value& value) { return builder_.emit(Op::Ne, {value, value}); }

  static bool is_repeated(const Value& value) {
    if (value.op() == Op::Convert || value.op() == Op::Reshape) return is_repeated(value.operand(0));
    return value.op() == Op::Broadcast || value.op() == Op::Constant;
  }

  // The same value, through an op that neither XLA nor LLVM looks past. XLA drops its own barriers before it fuses.
  Value opaque(const Value& value) {
    const Value nan =
        builder_.constant(bits_of(std::numeric_limits<double>::quiet_NaN(), value.dtype()), value.dtype());
    return builder_.emit(Op::Select,
                         {is_nan(value), builder_.emit<Op::Broadcast>({nan}, {.shape = value.shape()}), value});
  }

  const bool is_exact_;
};

}  // namespace

Computation avoid_cpu_faults(const Computation& computation, bool is_exact) {
  return FaultAvoider(is_exact).run(computation);
}

}  // namespace tx::stablehlo
