#include "codegen/half_floats.h"

#include "codegen/arithmetic.h"

namespace tx::codegen {
namespace {

constexpr int kDroppedByFloat16 = 13;               // fraction bits of a float32
constexpr Bits kBiasChange = (127 - 15) << 23;      // between the two exponents, in a float32's place
constexpr Bits kSmallestNormalFloat16 = 113 << 23;  // as a float32

// Integer arithmetic on the 32 bits of each lane.
class Words {
 public:
  Words(FunctionWriter& out, int lanes) : out_(out), lanes_(lanes) {}

  Operand word(Bits bits) const { return constant(bits, DType::Int32, lanes_); }
  Operand number(double value) const { return constant(bits_of(value, DType::Float32), DType::Float32, lanes_); }
  Operand with(const char* name, const Operand& left, Bits right) { return instruction(out_, name, left, word(right)); }
  Operand is_below(const Operand& left, Bits right) { return compare(out_, "ult", left, word(right)); }
  Operand of(const Operand& value) { return cast(out_, "bitcast", value, DType::Int32); }
  Operand as_float(const Operand& bits) { return cast(out_, "bitcast", bits, DType::Float32); }

  // A carry out of the fraction raises the exponent, as it should.
  Operand drop_bits(const Operand& bits, int count) {
    const Operand is_odd = with("and", with("lshr", bits, count), 1);
    return with("lshr", instruction(out_, "add", with("add", bits, (1 << (count - 1)) - 1), is_odd), count);
  }

  Operand widen_float16(const Operand& bits) {
    const Operand size = with("and", bits, 0x7FFF), shifted = with("shl", size, kDroppedByFloat16);
    const Operand subnormal = instruction(out_, "fmul", cast(out_, "sitofp", size, DType::Float32), number(0x1p-24));
    const Operand finite = select(out_, is_below(size, 0x400), of(subnormal), with("add", shifted, kBiasChange));
    const Operand magnitude = select(out_, is_below(size, 0x7C00), finite, with("or", shifted, 0x7F800000));
    return instruction(out_, "or", magnitude, with("shl", with("and", bits, 0x8000), 16));
  }

  Operand round_to_float16(const Operand& bits) {
    const Operand size = with("and", bits, 0x7FFFFFFF);
    // The floats from 0.5 on are as far apart as the subnormals of float16, so this sum rounds to one of them.
    const Operand subnormal = with("and", of(instruction(out_, "fadd", as_float(size), number(0.5))), 0x7FF);
    const Operand normal = drop_bits(with("sub", size, kBiasChange), kDroppedByFloat16);
    const Operand ordered = select(out_, is_below(size, kSmallestNormalFloat16), subnormal,
                                   intrinsic(out_, "umin", {normal, word(0x7C00)}));
    const Operand magnitude = select(out_, is_below(size, 0x7F800001), ordered, word(0x7E00));
    return instruction(out_, "or", magnitude, with("and", with("lshr", bits, 16), 0x8000));
  }

 private:
  FunctionWriter& out_;
  const int lanes_;
};

// Each x86 with FMA has F16C, and ARM has both. Elsewhere LLVM would call a function that may not be in the process.
bool has_instructions(const FunctionWriter& out, DType dtype) {
  return dtype == DType::Float16 && out.module.target.has_fma;
}

}  // namespace

Operand widen_half(FunctionWriter& out, const Operand& value) {
  if (has_instructions(out, value.dtype)) {
    const std::string type = vector_of("half", value.lanes);
    const std::string half = out.assign("bitcast " + value.typed() + " to " + type);
    return out.assign("fpext " + type + " " + half + " to " + type_name(DType::Float32, value.lanes), DType::Float32,
                      value.lanes);
  }
  Words words(out, value.lanes);
  const Operand bits = cast(out, "zext", value, DType::Int32);
  return words.as_float(value.dtype == DType::BFloat16 ? words.with("shl", bits, 16) : words.widen_float16(bits));
}

Operand round_to_half(FunctionWriter& out, const Operand& value, DType dtype) {
  if (has_instructions(out, dtype)) {
    const std::string type = vector_of("half", value.lanes);
    const std::string half = out.assign("fptrunc " + value.typed() + " to " + type);
    return out.assign("bitcast " + type + " " + half + " to " + type_name(dtype, value.lanes), dtype, value.lanes);
  }
  Words words(out, value.lanes);
  const Operand bits = words.of(value);
  const Operand rounded = dtype == DType::Float16 ? words.round_to_float16(bits)
                                                  : select(out, compare(out, "uno", value, value), words.word(0x7FC0),
                                                           words.drop_bits(bits, 16));
  return cast(out, "trunc", rounded, dtype);
}

}  // namespace tx::codegen
