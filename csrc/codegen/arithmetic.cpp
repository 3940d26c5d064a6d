#include "codegen/arithmetic.h"

#include <cmath>

#include "codegen/half_floats.h"
#include "codegen/vector_math.h"
#include "support/error.h"

namespace tx::codegen {
namespace {

Operand like(const Operand& model, double value) {
  return constant(bits_of(value, model.dtype), model.dtype, model.lanes);
}

// The variant of an instruction for a float, a signed integer, or any other.
const char* by_kind(const Operand& value, const char* floating, const char* with_sign, const char* without_sign) {
  return is_float(value.dtype) ? floating : is_signed(value.dtype) ? with_sign : without_sign;
}

// As the processor converts, and so torch there.
Operand float_to_integer(FunctionWriter& out, const Operand& value, DType dtype) {
  const DType wide = converts_floats_through(dtype);
  Operand result{"", wide, value.lanes};
  if (out.module.target.saturates) {
    const std::string name =
        str("llvm.fptosi.sat.", type_suffix(wide, value.lanes), ".", type_suffix(value.dtype, value.lanes));
    result.name = out.call(result.type(), name, {{value.type(), value.name}});
  } else {
    const double limit = std::ldexp(1.0, 8 * size_of(wide) - 1);
    const Operand fits = compare(out, "olt", intrinsic(out, "fabs", {value}), like(value, limit));
    result = cast(out, "fptosi", select(out, fits, value, like(value, -limit)), wide);
  }
  return wide == dtype ? result : cast(out, "trunc", result, dtype);
}

Operand convert(FunctionWriter& out, const Operand& value, DType dtype) {
  if (is_opaque(value.dtype)) return widen_half(out, value);
  if (is_opaque(dtype)) return round_to_half(out, value, dtype);
  if (dtype == DType::Bool) return compare(out, by_kind(value, "une", "ne", "ne"), value, like(value, 0));
  const bool widens = value.dtype == DType::Bool || size_of(dtype) > size_of(value.dtype);
  if (is_float(dtype)) return cast(out, by_kind(value, widens ? "fpext" : "fptrunc", "sitofp", "uitofp"), value, dtype);
  if (is_float(value.dtype)) return float_to_integer(out, value, dtype);
  if (widens) return cast(out, is_signed(value.dtype) ? "sext" : "zext", value, dtype);
  return cast(out, size_of(dtype) == size_of(value.dtype) ? "bitcast" : "trunc", value, dtype);
}

// The hardware traps on a divisor of 0, and on -1 under the lowest integer.
Operand divide_integers(FunctionWriter& out, Op op, const Operand& left, const Operand& right) {
  Operand divisor = select(out, compare(out, "eq", right, like(right, 0)), like(right, 1), right);
  if (!is_signed(left.dtype)) return instruction(out, op == Op::Div ? "udiv" : "urem", left, divisor);
  const Operand negates = compare(out, "eq", right, like(right, -1));
  divisor = select(out, negates, like(right, 1), divisor);
  if (op == Op::Rem) return instruction(out, "srem", left, divisor);
  return select(out, negates, instruction(out, "sub", like(left, 0), left), instruction(out, "sdiv", left, divisor));
}

Operand shift(FunctionWriter& out, Op op, const Operand& value, const Operand& distance) {
  const Operand last_bit = like(value, 8 * size_of(value.dtype) - 1);
  const Operand bounded = intrinsic(out, "umin", {distance, last_bit});
  if (op == Op::ShiftRight && is_signed(value.dtype)) return instruction(out, "ashr", value, bounded);
  return select(out, compare(out, "ule", distance, last_bit),
                instruction(out, op == Op::ShiftLeft ? "shl" : "lshr", value, bounded), like(value, 0));
}

Operand extreme(FunctionWriter& out, Op op, const Operand& left, const Operand& right) {
  const bool is_max = op == Op::Max;
  if (left.dtype == DType::Bool) return instruction(out, is_max ? "or" : "and", left, right);
  if (!is_float(left.dtype))
    return intrinsic(out, str(is_signed(left.dtype) ? "s" : "u", is_max ? "max" : "min"), {left, right});
  // The first select keeps a NaN on the left, and is one instruction on x86.
  const Operand ordered = select(out, compare(out, is_max ? "ogt" : "olt", right, left), right, left);
  return select(out, compare(out, "uno", right, right), right, ordered);
}

// By squaring. A negative exponent leaves only the powers of 1 and -1.
constexpr const char* kIntegerPower = R"(define internal i64 @integer_power(i64 %base, i64 %exponent) #0 {
entry:
  %negative = icmp slt i64 %exponent, 0
  %magnitude = call i64 @llvm.abs.i64(i64 %base, i1 false)
  %is_unit = icmp eq i64 %magnitude, 1
  %unit = zext i1 %is_unit to i64
  %first = select i1 %negative, i64 %unit, i64 1
  br label %step
step:
  %result = phi i64 [%first, %entry], [%next_result, %step]
  %square = phi i64 [%base, %entry], [%next_square, %step]
  %bits = phi i64 [%exponent, %entry], [%next_bits, %step]
  %odd = trunc i64 %bits to i1
  %factor = select i1 %odd, i64 %square, i64 1
  %next_result = mul i64 %result, %factor
  %next_square = mul i64 %square, %square
  %next_bits = lshr i64 %bits, 1
  %done = icmp eq i64 %next_bits, 0
  br i1 %done, label %exit, label %step
exit:
  ret i64 %next_result
}
)";

Operand integer_power(FunctionWriter& out, const Operand& base, const Operand& exponent) {
  if (out.module.is_new("integer_power")) out.module.define(kIntegerPower);
  out.module.declare("declare i64 @llvm.abs.i64(i64, i1)");
  const std::vector wide = {convert(out, base, DType::Int64), convert(out, exponent, DType::Int64)};
  return convert(out, for_each_lane(out, "integer_power", wide, /*is_external=*/false), base.dtype);
}

// A complex number is held as one integer with the bits of both parts.
Operand part(FunctionWriter& out, const Operand& value, bool is_imaginary, DType dtype) {
  const Operand pairs =
      out.assign("bitcast " + value.typed() + " to " + type_name(dtype, 2 * value.lanes), dtype, 2 * value.lanes);
  if (value.lanes == 1) return lane_of(out, pairs, is_imaginary);
  Ints lanes = count_up(value.lanes);
  for (int64_t& lane : lanes) lane = 2 * lane + is_imaginary;
  return out.assign("shufflevector " + pairs.typed() + ", " + pairs.type() + " poison, " + shuffle_mask(lanes), dtype,
                    value.lanes);
}

Operand interleave(FunctionWriter& out, const Operand& real, const Operand& imaginary, DType dtype) {
  const std::string pairs = type_name(real.dtype, 2 * real.lanes);
  Ints lanes = count_up(2 * real.lanes);
  for (int64_t& lane : lanes) lane = lane / 2 + lane % 2 * real.lanes;
  const auto inserted = [&](const std::string& into, const Operand& scalar, int lane) {
    return out.assign(str("insertelement ", pairs, " ", into, ", ", scalar.typed(), ", i32 ", lane));
  };
  const std::string joined =
      real.lanes == 1
          ? inserted(inserted("poison", real, 0), imaginary, 1)
          : out.assign("shufflevector " + real.typed() + ", " + imaginary.typed() + ", " + shuffle_mask(lanes));
  return out.assign(str("bitcast ", pairs, " ", joined, " to ", type_name(dtype, real.lanes)), dtype, real.lanes);
}

}  // namespace

Operand apply(FunctionWriter& out, Op op, const std::vector<Operand>& operands, DType result) {
  const Operand &left = operands[0], &right = operands.back();
  const bool floats = is_float(left.dtype);
  switch (op) {
    case Op::Neg:
      return floats ? out.assign("fneg " + left.typed(), result, left.lanes)
                    : instruction(out, "sub", like(left, 0), left);
    case Op::Abs:
      if (floats) return intrinsic(out, "fabs", operands);
      return is_signed(result) ? intrinsic(out, "abs", {left, constant(0, DType::Bool)}) : left;
    case Op::Not: return instruction(out, "xor", left, like(left, -1));
    case Op::Floor: return intrinsic(out, "floor", operands);
    case Op::Ceil: return intrinsic(out, "ceil", operands);
    case Op::Round: return intrinsic(out, "rint", operands);
    case Op::Sqrt: return intrinsic(out, "sqrt", operands);
    case Op::Convert: return left.dtype == result ? left : convert(out, left, result);
    case Op::Bitcast: return cast(out, "bitcast", left, result);
    case Op::Real:
    case Op::Imag: return part(out, left, op == Op::Imag, result);
    case Op::Complex: return interleave(out, left, right, result);
    case Op::Add: return instruction(out, floats ? "fadd" : "add", left, right);
    case Op::Sub: return instruction(out, floats ? "fsub" : "sub", left, right);
    case Op::Mul: return instruction(out, floats ? "fmul" : "mul", left, right);
    case Op::Div: return floats ? instruction(out, "fdiv", left, right) : divide_integers(out, op, left, right);
    case Op::Rem: return floats ? apply_math(out, op, operands) : divide_integers(out, op, left, right);
    case Op::Pow: return floats ? apply_math(out, op, operands) : integer_power(out, left, right);
    case Op::Max:
    case Op::Min: return extreme(out, op, left, right);
    case Op::And: return instruction(out, "and", left, right);
    case Op::Or: return instruction(out, "or", left, right);
    case Op::Xor: return instruction(out, "xor", left, right);
    case Op::ShiftLeft:
    case Op::ShiftRight: return shift(out, op, left, right);
    case Op::Eq: return compare(out, by_kind(left, "oeq", "eq", "eq"), left, right);
    case Op::Ne: return compare(out, by_kind(left, "une", "ne", "ne"), left, right);
    case Op::Lt: return compare(out, by_kind(left, "olt", "slt", "ult"), left, right);
    case Op::Le: return compare(out, by_kind(left, "ole", "sle", "ule"), left, right);
    case Op::Select: return select(out, operands[0], operands[1], operands[2]);
    case Op::MulAdd:
      if (out.module.target.has_fma) return intrinsic(out, "fma", operands);
      return instruction(out, "fadd", instruction(out, "fmul", operands[0], operands[1]), operands[2]);
    default: return apply_math(out, op, operands);
  }
}

Operand intrinsic(FunctionWriter& out, const std::string& name, const std::vector<Operand>& operands) {
  const Operand& first = operands[0];
  FunctionWriter::Arguments arguments;
  for (const Operand& operand : operands) arguments.emplace_back(operand.type(), operand.name);
  return {out.call(first.type(), "llvm." + name + "." + type_suffix(first.dtype, first.lanes), arguments), first.dtype,
          first.lanes};
}

Operand instruction(FunctionWriter& out, const std::string& name, const Operand& left, const Operand& right) {
  return out.assign(name + " " + left.typed() + ", " + right.name, left.dtype, left.lanes);
}

Operand compare(FunctionWriter& out, const std::string& predicate, const Operand& left, const Operand& right) {
  return {instruction(out, (is_float(left.dtype) ? "fcmp " : "icmp ") + predicate, left, right).name, DType::Bool,
          left.lanes};
}

Operand select(FunctionWriter& out, const Operand& mask, const Operand& on_true, const Operand& on_false) {
  return out.assign("select " + mask.typed() + ", " + on_true.typed() + ", " + on_false.typed(), on_true.dtype,
                    on_true.lanes);
}

Operand cast(FunctionWriter& out, const std::string& name, const Operand& value, DType dtype) {
  return out.assign(name + " " + value.typed() + " to " + type_name(dtype, value.lanes), dtype, value.lanes);
}

Operand splat(FunctionWriter& out, const Operand& scalar, int lanes) {
  const std::string type = type_name(scalar.dtype, lanes);
  if (scalar.name[0] != '%') return {"splat (" + scalar.typed() + ")", scalar.dtype, lanes, scalar.name};
  const std::string first = out.assign("insertelement " + type + " poison, " + scalar.typed() + ", i32 0");
  return {out.assign("shufflevector " + type + " " + first + ", " + type + " poison, " + vector_of("i32", lanes) +
                     " zeroinitializer"),
          scalar.dtype, lanes, scalar.name};
}

Operand lane_of(FunctionWriter& out, const Operand& vector, int lane) {
  if (vector.lanes == 1) return vector;
  if (!vector.uniform.empty()) return {vector.uniform, vector.dtype};
  return out.assign("extractelement " + vector.typed() + ", i32 " + std::to_string(lane), vector.dtype, 1);
}

Operand combine_lanes(FunctionWriter& out, Op combiner, Operand vector) {
  if (vector.dtype == DType::Bool && vector.lanes > 1) {
    const std::string word = str("i", vector.lanes), bits = out.assign("bitcast " + vector.typed() + " to " + word);
    const bool is_any = combiner == Op::Max;
    return out.assign(str(is_any ? "icmp ne " : "icmp eq ", word, " ", bits, is_any ? ", 0" : ", -1"), DType::Bool, 1);
  }
  while (vector.lanes > 1) {
    const int half = vector.lanes / 2;
    std::vector<Operand> halves;
    for (const int first : {0, half}) {
      Ints lanes = count_up(half);
      for (int64_t& lane : lanes) lane += first;
      halves.push_back(half == 1 ? lane_of(out, vector, first)
                                 : out.assign("shufflevector " + vector.typed() + ", " + vector.type() + " poison, " +
                                                  shuffle_mask(lanes),
                                              vector.dtype, half));
    }
    vector = apply(out, combiner, halves, vector.dtype);
  }
  return vector;
}

Operand for_each_lane(FunctionWriter& out, const std::string& function, const std::vector<Operand>& operands,
                      bool is_external) {
  const std::string scalar = type_name(operands[0].dtype);
  Operand result{"poison", operands[0].dtype, operands[0].lanes};
  for (int lane = 0; lane < result.lanes; ++lane) {
    FunctionWriter::Arguments arguments;
    for (const Operand& operand : operands) arguments.emplace_back(scalar, lane_of(out, operand, lane).name);
    const std::string value =
        is_external
            ? out.call(scalar, function, arguments)
            : out.assign(str(
                  "call ", scalar, " @", function, "(",
                  join(arguments, [](const auto& argument) { return argument.first + " " + argument.second; }), ")"));
    result.name = result.lanes == 1
                      ? value
                      : out.assign(str("insertelement ", result.typed(), ", ", scalar, " ", value, ", i32 ", lane));
  }
  return result;
}

}  // namespace tx::codegen
