#include "stablehlo/legalise.h"

#include <cmath>

#include "ir/polynomials.h"
#include "ir/rewriter.h"
#include "layout/erase_layouts.h"
#include "layout/ops.h"
#include "stablehlo/windows.h"
#include "support/error.h"
#include "support/processor.h"
#include "transforms/passes.h"

namespace tx::stablehlo {
namespace {

// Whether XLA may find that the op changes only the shape or the order in which memory is read.
bool may_move_nothing(const Value& value) {
  const Op op = value.op();
  const bool can_be_free = op == Op::Reshape || op == Op::Transpose || op == Op::Broadcast || op == Op::Reduce ||
                           op == Op::Reverse || op == Op::Slice || op == Op::Cumulative;
  return can_be_free && value.type().elements() == value.operand(0).type().elements();
}

Value memory_of(Value value) {
  while (may_move_nothing(value)) value = Value(value.operand(0));
  return value;
}

// XLA reshapes what it computes as it likes, as it does a gather's result, but not an argument or an updated buffer.
bool keeps_its_shape(const Value& value) {
  return value.node->operands.empty() || value.op() == Op::UpdateSlice || value.op() == Op::While;
}

// XLA updates in place, and keeps an update that reads its destination out of the same loop. But it does not see
// that the two are one if either has been reshaped, and then `x[1:] = x[:-1].clone()` smears the first element.
bool reads_under_another_shape(const Value& update, const Value& destination) {
  if (update.type().usual_elements() <= 1) return false;
  const Value memory = memory_of(destination);
  ValueSet seen = {update};
  for (Values pending = {update}; !pending.empty();) {
    const Value value = std::move(pending.back());
    pending.pop_back();
    if (memory_of(value) == memory) {
      if (value != destination || destination != memory || !keeps_its_shape(memory)) return true;
      continue;
    }
    const bool is_fusible = value.node->regions.empty() && value.op() != Op::Dot && value.type().usual_elements() > 1;
    if (!is_fusible || value.node->stamp < memory.node->stamp) continue;
    for (const Value& operand : value.node->operands) {
      if (seen.insert(operand).second) pending.push_back(operand);
    }
  }
  return false;
}

class Legaliser : public Rewriter {
 public:
  explicit Legaliser(bool inline_composites) : inline_composites_(inline_composites) {}

 private:
  Value rewrite(const Node& node, Values operands) override {
    const Type& type = node.type();
    switch (node.op) {
      case Op::Copy: return operands[0];
      case Op::Undefined:
        return builder_.emit<Op::Broadcast>({builder_.constant(0, type.dtype)}, {.shape = type.shape});
      case Op::Erf: return erf(operands[0]);
      case Op::MulAdd: return apply(Op::Add, apply(Op::Mul, operands[0], operands[1]), operands[2]);
      case Op::Abs: return magnitude(operands[0]);
      case Op::Pow:
        if (is_integer(type.dtype)) return integer_power(operands[0], operands[1]);
        break;
      case Op::Convert:
        if (is_float(operands[0].dtype()) && is_integer(type.dtype)) return float_to_integer(operands[0], type.dtype);
        // XLA turns a product with a converted bool into a select, which makes 0 of NaN * 0.
        if (operands[0].dtype() == DType::Bool && !is_integer(type.dtype) && type.dtype != DType::Bool) {
          operands[0] = builder_.emit<Op::Convert>(operands, {.dtype = DType::Int8});
        }
        break;
      case Op::UpdateSlice:
        if (product(node.as<attr::Update>().steps) != 1) return strided_update(node, operands);
        return dense_update(std::move(operands));
      case Op::Window: return padded_window(builder_, node, operands);
      case Op::UpdateWindow: return without_steps(padded_update(builder_, node, operands));
      case Op::Scatter:
        // StableHLO skips an update that is out of range.
        for (size_t k = 0; k < node.as<attr::Scatter>().dims.size(); ++k) {
          Value& index = operands[2 + k];
          index = apply(Op::Min, apply(Op::Max, index, like(index, 0)),
                        spread(word(type.shape[node.as<attr::Scatter>().dims[k]] - 1), index.shape()));
        }
        break;
      default: break;
    }
    return Rewriter::rewrite(node, std::move(operands));
  }

  Values rewrite_effect(const Node& node, Values operands) override {
    return node.op == Op::Check ? Values() : Rewriter::rewrite_effect(node, std::move(operands));
  }

  // A lowering is for our own back ends. The exporter inlines a composite with a side effect, and keeps the effect.
  Values rewrite_composite(const Node& node) override {
    // Shape refinement cannot look into a decomposition.
    const bool has_formulas = is_or_holds(node, [](const Node& inner) {
      return inner.op == Op::Size ||
             std::ranges::any_of(inner.operands, [](const Value& x) { return x.shape().is_symbolic(); });
    });
    const bool is_inlined = (inline_composites_ || has_formulas) && !node.as<attr::Composite>().has_side_effect;
    return is_inlined ? inline_composite(node, node.regions[0]) : copy_composite(node, 1);
  }

  Value apply(Op op, const Value& left, const Value& right) { return builder_.emit(op, {left, right}); }

  Value filled(DType dtype, const Shape& shape, double number) {
    return spread(builder_.constant(bits_of(number, dtype), dtype), shape);
  }

  Value spread(const Value& scalar, const Shape& shape) {
    return shape.empty() ? scalar : builder_.emit<Op::Broadcast>({scalar}, {.shape = shape});
  }

  Value like(const Value& model, double number) { return filled(model.dtype(), model.shape(), number); }

  // StableHLO leaves NaN and what does not fit undefined. They give what they do in torch on this machine.
  Value float_to_integer(const Value& x, DType dtype) {
    const DType wide = converts_floats_through(dtype);
    const double limit = std::ldexp(1.0, 8 * size_of(wide) - 1);
    const Value fits = apply(Op::Lt, builder_.emit(Op::Abs, {x}), like(x, limit));
    const Value converted = builder_.emit<Op::Convert>({x}, {.dtype = wide});
    Value beyond = like(converted, -limit);
    if (kHostSaturates) {
      beyond = builder_.emit(Op::Select, {apply(Op::Lt, like(x, 0), x), builder_.emit(Op::Not, {beyond}), beyond});
      beyond = builder_.emit(Op::Select, {apply(Op::Eq, x, x), beyond, like(converted, 0)});
    }
    const Value result = builder_.emit(Op::Select, {fits, converted, beyond});
    return wide == dtype ? result : builder_.emit<Op::Convert>({result}, {.dtype = dtype});
  }

  Value evaluate(const Polynomial& polynomial, const Value& x) {
    const std::vector<double>& coefficients = x.dtype() == DType::Float32 ? polynomial.float32 : polynomial.float64;
    Value sum = like(x, coefficients[0]);
    for (size_t k = 1; k < coefficients.size(); ++k)
      sum = apply(Op::Add, apply(Op::Mul, sum, x), like(x, coefficients[k]));
    return sum;
  }

  Value erf(const Value& x) {
    const Value size = apply(Op::Min, builder_.emit(Op::Abs, {x}), like(x, x.dtype() == DType::Float32 ? 4 : 6));
    const Value small = apply(Op::Add, x, apply(Op::Mul, x, evaluate(kErf, apply(Op::Mul, size, size))));
    const Value tail = builder_.emit(Op::Exp, {evaluate(kErfTail, apply(Op::Sub, size, like(x, 2)))});
    const Value large = builder_.emit(
        Op::Select, {apply(Op::Lt, x, like(x, 0)), apply(Op::Sub, tail, like(x, 1)), apply(Op::Sub, like(x, 1), tail)});
    return builder_.emit(Op::Select, {apply(Op::Lt, size, like(x, 1)), small, large});
  }

  // XLA reads only the low six bits of an exponent, so it is given five at a time.
  Value integer_power(Value base, const Value& exponent) {
    Value result = like(base, 1);
    const Value is_unit = apply(Op::Eq, magnitude(base), like(base, 1));
    for (int shift = 0; shift < 8 * size_of(base.dtype()); shift += 5) {
      const Value digit = apply(Op::And, apply(Op::ShiftRight, exponent, like(base, shift)), like(base, 31));
      result = apply(Op::Mul, result, apply(Op::Pow, base, digit));
      base = apply(Op::Pow, base, like(base, 32));
    }
    return builder_.emit(Op::Select,
                         {apply(Op::Or, is_unit, apply(Op::Le, like(base, 0), exponent)), result, like(base, 0)});
  }

  Value magnitude(const Value& x) { return x.dtype() == DType::UInt8 ? x : builder_.emit(Op::Abs, {x}); }

  Value without_steps(const Value& updated) {
    const Node& node = *updated.node;
    return rewrite(node, node.op == Op::Slice ? Values{without_steps(node.operands[0])} : node.operands);
  }

  // Reads the span that the update covers, replaces every step-th element, and writes the span back.
  Value strided_update(const Node& node, Values operands) {
    const Ints& steps = node.as<attr::Update>().steps;
    const Shape counts = operands[1].shape();
    Shape spread, whole, span;
    Ints dims;
    for (size_t dim = 0; dim < counts.size(); ++dim) {
      dims.push_back(2 * dim);
      spread.insert(spread.end(), {counts[dim], steps[dim]});
      whole.push_back(counts[dim] * steps[dim]);
      span.push_back((counts[dim] - 1) * steps[dim] + 1);
    }
    const Ints ones(counts.size(), 1);
    Value repeated = builder_.emit<Op::Broadcast>({operands[1]}, {.shape = spread, .dims = dims});
    repeated = builder_.emit<Op::Reshape>({repeated}, {.shape = whole});
    repeated = builder_.emit<Op::Slice>({repeated}, {.shape = span, .starts = Ints(counts.size(), 0), .steps = ones});

    Values read = operands;
    read.erase(read.begin() + 1);
    const Value before = builder_.emit<Op::DynamicSlice>(read, {.shape = span});
    for (int64_t dim = 0; dim < std::ssize(counts); ++dim) {
      if (steps[dim] == 1) continue;
      const Value position = builder_.emit<Op::Iota>({}, {.shape = span, .dim = dim});
      const Value is_hit = apply(Op::Eq, apply(Op::Rem, position, like(position, steps[dim])), like(position, 0));
      repeated = builder_.emit(Op::Select, {is_hit, repeated, before});
    }
    operands[1] = repeated;
    return dense_update(std::move(operands));
  }

  // Where XLA would overwrite what it has yet to read, the result is selected instead.
  Value dense_update(Values operands) {
    const attr::Update attributes{.steps = Ints(operands[0].shape().size(), 1)};
    if (!reads_under_another_shape(operands[1], operands[0]))
      return builder_.emit(Op::UpdateSlice, operands, attributes);
    const auto placed = [&](const Value& part) {
      Values onto_zeros = operands;
      onto_zeros[0] = filled(part.dtype(), operands[0].shape(), 0);
      onto_zeros[1] = part;
      return builder_.emit(Op::UpdateSlice, onto_zeros, attributes);
    };
    const Value is_inside = placed(filled(DType::Bool, operands[1].shape(), 1));
    return builder_.emit(Op::Select, {is_inside, placed(operands[1]), operands[0]});
  }

  const bool inline_composites_;
};

}  // namespace

Computation legalise(const Computation& computation, bool inline_composites) {
  const Computation plain = layout::has_layouts(computation) ? layout::erase_layouts(computation) : computation;
  return Legaliser(inline_composites).run(expand_convolutions(plain, /*of_floats=*/false));
}

}  // namespace tx::stablehlo
