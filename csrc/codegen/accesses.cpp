#include "codegen/accesses.h"

#include "codegen/arithmetic.h"
#include "support/error.h"

namespace tx::codegen {
namespace {

using loop::Code;
using loop::Instruction;

// Memory holds a bool as a byte.
DType in_memory(DType dtype) { return dtype == DType::Bool ? DType::UInt8 : dtype; }

// torch aligns a complex128 only as its parts.
std::string alignment_of(DType dtype) { return std::to_string(std::min(size_of(dtype), 8)); }

template <class Element>
Operand vector_constant(DType dtype, int lanes, Element element) {
  return {"<" + join(count_up(lanes), [&](int64_t lane) { return constant(element(lane), dtype).typed(); }) + ">",
          dtype, lanes};
}

class AccessEmitter {
 public:
  AccessEmitter(FunctionWriter& out, const std::string& memory, bool avoids_masks)
      : out_(out), memory_(memory), avoids_masks_(avoids_masks) {}

  Operand emit(const Instruction& access, std::vector<Operand> operands) {
    if (access.stride == -1 && operands[0].lanes == 1) return emit_backward(access, std::move(operands));
    if (access.code == Code::Load) return apply(out_, Op::Convert, {load(access, operands)}, access.dtype);
    operands[1] = apply(out_, Op::Convert, {operands[1]}, in_memory(access.dtype));
    operands.size() > 2 ? masked_store(access, operands[0], operands[1], operands[2])
                        : store(access, operands[0], operands[1]);
    return {};
  }

 private:
  // As an access of neighbours, with the active lanes in the opposite order.
  Operand emit_backward(Instruction access, std::vector<Operand> operands) {
    Ints order = count_up(access.lanes);
    std::reverse(order.begin(), order.begin() + access.active);
    const auto reversed = [&](const Operand& value) {
      return out_.assign("shufflevector " + value.typed() + ", " + value.type() + " poison, " + shuffle_mask(order),
                         value.dtype, value.lanes);
    };
    for (size_t k = 1; k < operands.size(); ++k) operands[k] = reversed(operands[k]);
    access.stride = 1;
    access.number -= access.active - 1;
    const Operand result = emit(access, std::move(operands));
    return access.code == Code::Load ? reversed(result) : result;
  }

  // Not `inbounds`: lanes that are masked off may point outside the buffer.
  std::string advance(const std::string& pointer, const Instruction& access, const Operand& elements) {
    if (elements.name == "0") return pointer;
    return out_.assign("getelementptr " + type_name(in_memory(access.dtype)) + ", ptr " + pointer + ", " +
                       elements.typed());
  }

  std::string first_element(const Instruction& access, const Operand& offset, int64_t skipped = 0) {
    return advance(advance(memory_, access, offset), access, constant(access.number + skipped, DType::Int64));
  }

  std::string lane_pointers(const Instruction& access, const Operand& offset) {
    const Operand steps =
        vector_constant(DType::Int64, access.lanes, [&](int64_t lane) { return lane * access.stride; });
    if (offset.lanes == 1) return advance(first_element(access, offset), access, steps);
    return advance(first_element(access, {"0"}), access, instruction(out_, "add", offset, steps));
  }

  static Operand active_lanes(const Instruction& access) {
    return vector_constant(DType::Bool, access.lanes, [&](int64_t lane) { return lane < access.active; });
  }

  // The first `count` lanes of `value`, in a vector of `lanes` that is otherwise zero.
  Operand resized(const Operand& value, int count, int lanes) {
    Ints picked = count_up(lanes);
    for (int lane = count; lane < lanes; ++lane) picked[lane] = value.lanes;
    return out_.assign(
        "shufflevector " + value.typed() + ", " + value.type() + " zeroinitializer, " + shuffle_mask(picked),
        value.dtype, lanes);
  }

  Operand plain_load(const std::string& pointer, DType dtype, int lanes) {
    return out_.assign("load " + type_name(dtype, lanes) + ", ptr " + pointer + ", align " + alignment_of(dtype), dtype,
                       lanes);
  }

  void plain_store(const std::string& pointer, const Operand& value) {
    out_.line("store " + value.typed() + ", ptr " + pointer + ", align " + alignment_of(value.dtype));
  }

  static bool is_contiguous(const Instruction& access, const Operand& offset) {
    return access.lanes == 1 || (access.stride == 1 && offset.lanes == 1);
  }

  bool avoids_masks() const { return avoids_masks_ || !out_.module.target.has_avx512; }

  Operand load(const Instruction& access, const std::vector<Operand>& operands) {
    const DType dtype = in_memory(access.dtype);
    const Operand& offset = operands[0];
    const bool is_masked = operands.size() > 1, contiguous = is_contiguous(access, offset);
    if (!is_masked && contiguous && access.active == access.lanes)
      return plain_load(first_element(access, offset), dtype, access.lanes);
    if (!is_masked && contiguous && avoids_masks() && access.active > 1) {
      return resized(plain_load(first_element(access, offset), dtype, access.active), access.active, access.lanes);
    }
    Operand result{"zeroinitializer", dtype, access.lanes};
    if (!is_masked && (!contiguous || avoids_masks())) {
      // Single loads are about as fast as the hardware's gather, and on many CPUs faster.
      for (int lane = 0; lane < access.active; ++lane) {
        const Operand element =
            plain_load(first_element(access, lane_of(out_, offset, lane), lane * access.stride), dtype, 1);
        result.name = out_.assign(str("insertelement ", result.typed(), ", ", element.typed(), ", i32 ", lane));
      }
      return result;
    }
    const Operand mask = is_masked ? instruction(out_, "and", operands[1], active_lanes(access)) : active_lanes(access);
    const std::string suffix = type_suffix(dtype, access.lanes);
    result.name = out_.call(result.type(),
                            contiguous ? "llvm.masked.load." + suffix + ".p0"
                                       : str("llvm.masked.gather.", suffix, ".v", access.lanes, "p0"),
                            {{vector_of("ptr", contiguous ? 1 : access.lanes),
                              contiguous ? first_element(access, offset) : lane_pointers(access, offset)},
                             {mask.type(), mask.name},
                             {result.type(), "zeroinitializer"}});
    return result;
  }

  Operand hidden(const Operand& mask) {
    const std::string bits = str("i", mask.lanes);
    std::string word = out_.assign("bitcast " + mask.typed() + " to " + bits);
    if (mask.lanes < 64) word = out_.assign(str("zext ", bits, " ", word, " to i64"));
    word = out_.assign(opaque("i64", word));
    if (mask.lanes < 64) word = out_.assign("trunc i64 " + word + " to " + bits);
    return out_.assign(str("bitcast ", bits, " ", word, " to ", mask.type()), mask.dtype, mask.lanes);
  }

  void masked_store(const Instruction& access, const Operand& offset, const Operand& value, Operand mask) {
    const bool contiguous = is_contiguous(access, offset);
    // LLVM 22 joins a narrowing to an AVX-512 store. If it then sees that one lane is active, it stores that lane
    // without the narrowing, over the bytes that follow.
    const bool may_be_narrowed = !is_float(value.dtype) && size_of(value.dtype) < 8 && access.lanes > 1;
    if (may_be_narrowed && contiguous && out_.module.target.has_avx512) mask = hidden(mask);
    const std::string suffix = type_suffix(value.dtype, value.lanes);
    out_.call("void",
              contiguous ? "llvm.masked.store." + suffix + ".p0"
                         : str("llvm.masked.scatter.", suffix, ".v", access.lanes, "p0"),
              {{value.type(), value.name},
               {vector_of("ptr", contiguous ? 1 : access.lanes),
                contiguous ? first_element(access, offset) : lane_pointers(access, offset)},
               {mask.type(), mask.name}});
  }

  void store(const Instruction& access, const Operand& offset, const Operand& value) {
    const bool contiguous = is_contiguous(access, offset);
    if (contiguous && access.active == access.lanes) return plain_store(first_element(access, offset), value);
    // For AArch64, LLVM 22 aborts on a store of three bytes that are narrowed from 64 bits (llvm-project#202039).
    const bool is_three_bytes = access.active == 3 && size_of(value.dtype) == 1;
    if (contiguous && !avoids_masks()) {
      masked_store(access, offset, value, active_lanes(access));
    } else if (contiguous && access.active > 1 && !is_three_bytes) {
      plain_store(first_element(access, offset), resized(value, access.active, access.active));
    } else {
      for (int lane = 0; lane < access.active; ++lane) {
        plain_store(first_element(access, lane_of(out_, offset, lane), lane * access.stride),
                    lane_of(out_, value, lane));
      }
    }
  }

  FunctionWriter& out_;
  const std::string& memory_;
  const bool avoids_masks_;
};

}  // namespace

Operand emit_access(FunctionWriter& out, const Instruction& access, const std::string& memory,
                    std::vector<Operand> operands, bool avoids_masks) {
  return AccessEmitter(out, memory, avoids_masks).emit(access, std::move(operands));
}

Operand lane_numbers(int lanes) {
  return vector_constant(DType::Int64, lanes, [](int64_t lane) { return lane; });
}

}  // namespace tx::codegen
