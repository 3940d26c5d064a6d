#include "codegen/vector_math.h"

#include <cmath>
#include <functional>
#include <limits>
#include <numbers>

#include "codegen/arithmetic.h"
#include "ir/polynomials.h"
#include "support/error.h"

namespace tx::codegen {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The functions for one float dtype and one number of lanes.
class Math {
 public:
  Math(FunctionWriter& out, const Operand& model)
      : out_(out),
        dtype_(model.dtype),
        lanes_(model.lanes),
        is_single_(dtype_ == DType::Float32),
        word_(is_single_ ? DType::Int32 : DType::Int64),
        fraction_bits_(is_single_ ? 23 : 52),
        bias_(is_single_ ? 127 : 1023) {}

  Operand exp(const Operand& x) {
    const Reduced reduced = reduce_by_ln2(clamp(x, pick(-104, -746), pick(89, 710)));
    const Operand near_one = add(reduced.expm1, number(1));
    if (out_.module.target.has_avx512 && lanes_ * size_of(dtype_) == 64) {
      const std::string type = x.type();
      return {out_.call(type, is_single_ ? "llvm.x86.avx512.mask.scalef.ps.512" : "llvm.x86.avx512.mask.scalef.pd.512",
                        {{type, near_one.name},
                         {type, reduced.turns.as_float.name},
                         {type, "zeroinitializer"},
                         {is_single_ ? "i16" : "i8", "-1"},
                         {"i32", "4"}}),
              dtype_, lanes_};
    }
    // In two steps, since the power itself may be beyond the dtype while the result is not.
    const Operand half = bits("ashr", reduced.turns.as_integer, 1);
    return mul(mul(near_one, power_of_two(half)),
               power_of_two(instruction(out_, "sub", reduced.turns.as_integer, half)));
  }

  Operand expm1(const Operand& x) {
    const Reduced reduced = reduce_by_ln2(clamp(x, -40, pick(89, 710)));
    const Operand half_power = power_of_two(bits("sub", reduced.turns.as_integer, 1));
    const Operand result = mul(mul_add(half_power, reduced.expm1, sub(half_power, number(0.5))), number(2));
    return where("olt", abs(x), 1e-20, x, result);
  }

  Operand tanh(const Operand& x) {
    const Reduced reduced = reduce_by_ln2(at_most(abs(add(x, x)), 40));
    const Operand power = power_of_two(reduced.turns.as_integer);
    // exp(2|x|) - 1 over exp(2|x|) + 1. Each waits for the polynomial, and for nothing after it.
    const Operand below = mul_add(power, reduced.expm1, sub(power, number(1)));
    return div(intrinsic(out_, "copysign", {below, x}), mul_add(power, reduced.expm1, add(power, number(1))));
  }

  Operand log(const Operand& x) {
    const Operand is_subnormal = compare(out_, "olt", x, number(std::ldexp(1.0, 1 - bias_)));
    const Operand normal = as_word(select(out_, is_subnormal, mul(x, number(std::ldexp(1.0, fraction_bits_))), x));
    // x = m * 2^e, with m between sqrt(1/2) and sqrt(2).
    const auto root_half = static_cast<Bits>(stored_form(bits_of(std::sqrt(0.5), dtype_), dtype_));
    const Operand shift = bits("ashr", bits("sub", normal, root_half), fraction_bits_);
    const Operand f = sub(as_float(instruction(out_, "sub", normal, bits("shl", shift, fraction_bits_))), number(1));
    const Operand e =
        sub(cast(out_, "sitofp", shift, dtype_), select(out_, is_subnormal, number(fraction_bits_), number(0)));

    const Operand s = div(f, add(f, number(2))), z = mul(s, s);
    const Operand correction = mul(s, mul_add(z, evaluate(kLog, z), negate(f)));
    Operand result = mul_add(e, number(ln2_high()), add(f, mul_add(e, number(ln2_low()), correction)));
    result = where("oeq", x, kInfinity, x, result);
    result = where("oeq", x, 0, number(-kInfinity), result);
    return where("oge", x, 0, result, number(std::numeric_limits<double>::quiet_NaN()));
  }

  // log(1 + x), and a term for what rounding 1 + x has lost.
  Operand log1p(const Operand& x) {
    const Operand sum = add(x, number(1));
    const Operand lost = div(sub(x, sub(sum, number(1))), sum);
    return where("oeq", sum, 1, x, add(log(sum), where("ord", lost, 0, lost, number(0))));
  }

  Operand erf(const Operand& x) {
    const Operand size = at_most(abs(x), pick(4, 6));
    const Operand small = mul_add(size, evaluate(kErf, mul(size, size)), size);
    const Operand large = sub(number(1), exp(evaluate(kErfTail, sub(size, number(2)))));
    return intrinsic(out_, "copysign", {where("ult", size, 1, small, large), x});
  }

  Operand sine(const Operand& x, bool is_cosine) {
    const std::string name = is_cosine ? "cos" : "sin";
    // Subtracting multiples of pi / 2 is exact enough only with fused multiply-add.
    if (!out_.module.target.has_fma) return library(name, {x});
    const Rounded quadrant = round_product(x, 2 / std::numbers::pi);
    Operand r = x;
    for (const double part : is_single_
                                 ? std::vector{0x1.921fb6p+0, -0x1.777a5cp-25, -0x1.ee59dap-50}
                                 : std::vector{0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54, -0x1.f1976b7ed8fbcp-110}) {
      r = mul_add(quadrant.as_float, number(-part), r);
    }
    const Operand z = mul(r, r), turns = bits("add", quadrant.as_integer, is_cosine);
    const Operand size = select(out_, compare(out_, "eq", bits("and", turns, 1), integer(0)),
                                mul_add(mul(r, z), evaluate(kSin, z), r), mul_add(z, evaluate(kCos, z), number(1)));
    const Operand sign = bits("shl", bits("and", turns, 2), 8 * size_of(dtype_) - 2);
    // A scalar would have to visit the integer registers to have its bit flipped.
    Operand result = lanes_ == 1 ? mul(size, as_float(instruction(out_, "or", as_word(number(1)), sign)))
                                 : as_float(instruction(out_, "xor", as_word(size), sign));
    if (!is_cosine) result = where("oeq", x, 0, x, result);

    return or_library(compare(out_, "ule", abs(x), number(pick(1e5, 1e9))), result, name, {x});
  }

  // float64 holds a float32 times a quotient below 2^24 exactly.
  Operand fmod(const Operand& x, const Operand& divisor) {
    if (!is_single_) return library("fmod", {x, divisor});
    const Operand a = widened(abs(x)), b = widened(abs(divisor));
    Math wide(out_, a);
    const Operand quotient = intrinsic(out_, "floor", {wide.div(a, b)}), rest = wide.sub(a, wide.mul(quotient, b));
    const Operand is_exact = instruction(out_, "and", compare(out_, "olt", quotient, wide.number(1 << 24)),
                                         compare(out_, "ord", rest, rest));
    return or_library(is_exact, intrinsic(out_, "copysign", {cast(out_, "fptrunc", rest, dtype_), x}), "fmod",
                      {x, divisor});
  }

  // The exponent is usually one Python number, and usually a small one.
  Operand pow(const Operand& x, const Operand& exponent) {
    const auto squared = [&] { return mul(x, x); };
    const auto root = [&] {
      return where("oeq", x, -kInfinity, number(kInfinity), add(intrinsic(out_, "sqrt", {x}), number(0)));
    };
    const std::vector<std::pair<double, Producer>> shortcuts = {
        {2, squared},
        {3, [&] { return mul(squared(), x); }},
        {0.5, root},
        {-0.5, [&] { return div(number(1), root()); }},
        {-1, [&] { return div(number(1), x); }},
        {-2, [&] { return div(number(1), squared()); }},
    };
    const std::function<Operand(size_t)> try_from = [&](size_t k) {
      if (k == shortcuts.size() || (lanes_ > 1 && exponent.uniform.empty())) return general_pow(x, exponent);
      const Operand matches =
          compare(out_, "oeq", lane_of(out_, exponent, 0), constant(bits_of(shortcuts[k].first, dtype_), dtype_));
      return choose(matches.name, false, shortcuts[k].second, [&] { return try_from(k + 1); });
    };
    return try_from(0);
  }

  // Through one helper for each function and type, which keeps the code at each use short.
  Operand library(const std::string& name, const std::vector<Operand>& operands) {
    const std::string helper = name + "." + type_suffix(dtype_, lanes_), type = type_name(dtype_, lanes_);
    const auto typed = [](const Operand& operand) { return operand.typed(); };
    if (out_.module.is_new(helper)) {
      FunctionWriter body(out_.module);
      std::vector<Operand> parameters;
      for (size_t k = 0; k < operands.size(); ++k) parameters.push_back({body.fresh(), dtype_, lanes_});
      body.line("ret " + for_each_lane(body, is_single_ ? name + "f" : name, parameters, /*is_external=*/true).typed());
      body.finish(str("internal ", type, " @", helper, "(", join(parameters, typed), ")"), "\"no-builtins\"");
    }
    return out_.assign(str("call ", type, " @", helper, "(", join(operands, typed), ")"), dtype_, lanes_);
  }

 private:
  using Producer = std::function<Operand()>;
  struct Rounded {
    Operand as_float, as_integer;
  };
  // exp(x) = 2^turns * (1 + expm1)
  struct Reduced {
    Rounded turns;
    Operand expm1;
  };

  Operand widened(const Operand& x) { return cast(out_, "fpext", x, DType::Float64); }

  // `result` in the lanes where it is valid. The library is called only if there are others.
  Operand or_library(const Operand& is_valid, const Operand& result, const std::string& name,
                     const std::vector<Operand>& operands) {
    const std::string all = lanes_ == 1 ? is_valid.name
                                        : out_.call("i1", "llvm.vector.reduce.and." + type_suffix(DType::Bool, lanes_),
                                                    {{is_valid.type(), is_valid.name}});
    return choose(
        all, true, [&] { return result; }, [&] { return select(out_, is_valid, result, library(name, operands)); });
  }

  // float64 has the bits to spare that exp(y * log(x)) loses.
  Operand general_pow(const Operand& x, const Operand& exponent) {
    if (!is_single_) return library("pow", {x, exponent});
    const Operand base = widened(x);
    Math wide(out_, base);
    const Operand result = cast(out_, "fptrunc", wide.exp(wide.mul(widened(exponent), wide.log(base))), dtype_);
    const Operand is_plain =
        instruction(out_, "and", compare(out_, "sge", as_word(x), integer(0)), compare(out_, "ord", result, result));
    return or_library(is_plain, result, "pow", {x, exponent});
  }

  double pick(double single, double wide) const { return is_single_ ? single : wide; }
  // ln(2) in two parts. The first is so short that its product with an exponent is exact.
  double ln2_high() const { return pick(0x1.62e4p-1, 0x1.62e42feep-1); }
  double ln2_low() const { return pick(0x1.7f7d1cp-20, 0x1.a39ef35793c76p-33); }

  Operand number(double value) const { return constant(bits_of(value, dtype_), dtype_, lanes_); }
  Operand integer(int64_t value) const { return constant(value, word_, lanes_); }
  Operand add(const Operand& a, const Operand& b) { return instruction(out_, "fadd", a, b); }
  Operand sub(const Operand& a, const Operand& b) { return instruction(out_, "fsub", a, b); }
  Operand mul(const Operand& a, const Operand& b) { return instruction(out_, "fmul", a, b); }
  Operand div(const Operand& a, const Operand& b) { return instruction(out_, "fdiv", a, b); }
  Operand mul_add(const Operand& a, const Operand& b, const Operand& c) {
    return apply(out_, Op::MulAdd, {a, b, c}, dtype_);
  }
  Operand negate(const Operand& a) { return apply(out_, Op::Neg, {a}, dtype_); }
  Operand abs(const Operand& a) { return intrinsic(out_, "fabs", {a}); }
  Operand bits(const char* name, const Operand& word, int64_t value) {
    return instruction(out_, name, word, integer(value));
  }
  Operand as_word(const Operand& value) { return cast(out_, "bitcast", value, word_); }
  Operand as_float(const Operand& word) { return cast(out_, "bitcast", word, dtype_); }
  Operand power_of_two(const Operand& exponent) {
    return as_float(bits("shl", bits("add", exponent, bias_), fraction_bits_));
  }

  Operand where(const char* predicate, const Operand& x, double limit, const Operand& on_true,
                const Operand& on_false) {
    return select(out_, compare(out_, predicate, x, number(limit)), on_true, on_false);
  }

  // NaN passes through both.
  Operand at_most(const Operand& x, double highest) { return where("ogt", x, highest, number(highest), x); }
  Operand clamp(const Operand& x, double lowest, double highest) {
    return at_most(where("olt", x, lowest, number(lowest), x), highest);
  }

  Operand evaluate(const Polynomial& polynomial, const Operand& x) {
    const std::vector<double>& coefficients = is_single_ ? polynomial.float32 : polynomial.float64;
    const auto pair_at = [&](size_t k) { return mul_add(number(coefficients[k]), x, number(coefficients[k + 1])); };
    // Two terms at a time, which halves the chain that a loop over scalars waits for.
    const size_t count = coefficients.size();
    if (count == 3) return mul_add(pair_at(0), x, number(coefficients[2]));
    const Operand square = mul(x, x);
    Operand sum = count % 2 ? number(coefficients[0]) : pair_at(0);
    for (size_t k = 2 - count % 2; k < count; k += 2) sum = mul_add(sum, square, pair_at(k));
    return sum;
  }

  // Adding a number whose last bit is worth 1 rounds to an integer, and leaves that in the low bits.
  Rounded round_product(const Operand& x, double factor) {
    const Operand shifter = number(std::ldexp(1.5, fraction_bits_));
    const Operand shifted = mul_add(x, number(factor), shifter);
    return {sub(shifted, shifter), instruction(out_, "sub", as_word(shifted), as_word(shifter))};
  }

  Reduced reduce_by_ln2(const Operand& x) {
    const Rounded turns = round_product(x, std::numbers::log2e);
    const Operand r = mul_add(turns.as_float, number(-ln2_low()), mul_add(turns.as_float, number(-ln2_high()), x));
    return {turns, mul_add(mul(r, r), evaluate(kExp, r), r)};
  }

  // Computes only one of the two.
  Operand choose(const std::string& flag, bool second_is_rare, const Producer& first, const Producer& second) {
    const std::string result = out_.allocate(type_name(dtype_, lanes_), 64);
    const std::string labels[] = {out_.fresh("first"), out_.fresh("second")}, done = out_.fresh("chosen");
    out_.branch(flag, labels[0], labels[1], second_is_rare);
    for (const int side : {0, 1}) {
      out_.label(labels[side]);
      out_.line("store " + (side == 0 ? first : second)().typed() + ", ptr " + result);
      out_.jump(done);
    }
    out_.label(done);
    return out_.assign("load " + type_name(dtype_, lanes_) + ", ptr " + result, dtype_, lanes_);
  }

  FunctionWriter& out_;
  const DType dtype_;
  const int lanes_;
  const bool is_single_;
  const DType word_;
  const int fraction_bits_, bias_;
};

}  // namespace

Operand apply_math(FunctionWriter& out, Op op, const std::vector<Operand>& operands) {
  const Operand& x = operands[0];
  Math math(out, x);
  switch (op) {
    case Op::Exp: return math.exp(x);
    case Op::Expm1: return math.expm1(x);
    case Op::Log: return math.log(x);
    case Op::Log1p: return math.log1p(x);
    case Op::Tanh: return math.tanh(x);
    case Op::Erf: return math.erf(x);
    case Op::Sin: return math.sine(x, /*is_cosine=*/false);
    case Op::Cos: return math.sine(x, /*is_cosine=*/true);
    case Op::Pow: return math.pow(x, operands[1]);
    case Op::Rem: return math.fmod(x, operands[1]);
    case Op::Atan2: return math.library("atan2", operands);
    default: TX_ASSERT(false, "no code for ", name_of(op));
  }
}

Operand call_math(FunctionWriter& out, Op op, const std::vector<Operand>& operands) {
  const Operand& x = operands[0];
  const auto heading = [&](const std::vector<Operand>& arguments) {
    return str(x.type(), " @outlined.", name_of(op), ".", type_suffix(x.dtype, x.lanes), "(",
               join(arguments, [](const Operand& one) { return one.typed(); }), ")");
  };
  std::vector<Operand> parameters;
  for (size_t k = 0; k < operands.size(); ++k) parameters.push_back({str("%x", k), x.dtype, x.lanes});
  if (out.module.is_new(heading(parameters))) {
    FunctionWriter function(out.module);
    function.line("ret " + apply_math(function, op, parameters).typed());
    function.finish("internal " + heading(parameters), "noinline");
  }
  return out.assign("call " + heading(operands), x.dtype, x.lanes);
}

}  // namespace tx::codegen
