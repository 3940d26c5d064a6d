#include "codegen/emit_kernel.h"

#include "codegen/arithmetic.h"
#include "codegen/services.h"

namespace tx::codegen {
namespace {

using namespace kernel;
using runtime::Services;

constexpr int64_t kStepsBetweenPolls = 1024;

// Memory holds a bool as a byte.
DType in_memory(DType dtype) { return dtype == DType::Bool ? DType::UInt8 : dtype; }

// torch aligns a complex128 only as its parts.
std::string alignment_of(DType dtype) { return std::to_string(std::min(size_of(dtype), 8)); }

template <class Element>
Operand vector_constant(DType dtype, int lanes, Element element) {
  return {"<" + join(count_up(lanes), [&](int64_t lane) { return constant(element(lane), dtype).typed(); }) + ">",
          dtype, lanes};
}

class KernelEmitter {
 public:
  KernelEmitter(FunctionWriter& out, const Kernel& kernel, const std::vector<std::string>& slots, bool is_inlined)
      : out_(out), kernel_(kernel), slots_(slots), is_inlined_(is_inlined), values_(kernel.instructions.size()) {}

  void emit(const std::vector<Reg>& body) {
    for (const Reg reg : body) {
      const Instruction& instruction = kernel_.instructions[reg];
      if (instruction.code == Code::For) {
        emit_loop(reg, instruction);
      } else {
        values_[reg] = emit(instruction);
      }
    }
  }

 private:
  Operand emit(const Instruction& instruction) {
    std::vector<Operand> operands;
    for (const Reg reg : instruction.operands) operands.push_back(values_[reg]);
    const DType dtype = instruction.dtype;
    const int lanes = instruction.lanes;
    switch (instruction.code) {
      case Code::Constant: return constant(instruction.number, dtype);
      case Code::ShardBegin: return {"%begin"};
      case Code::ShardEnd: return {"%end"};
      case Code::Lanes: return vector_constant(dtype, lanes, [](int64_t lane) { return lane; });
      case Code::Splat: return splat(out_, operands[0], lanes);
      case Code::Apply: return apply(out_, instruction.op, operands, dtype);
      case Code::Across: return combine_lanes(out_, instruction.op, operands[0]);
      case Code::Load: return apply(out_, Op::Convert, {load(instruction, operands)}, dtype);
      case Code::Store:
        operands[1] = apply(out_, Op::Convert, {operands[1]}, in_memory(dtype));
        operands.size() > 2 ? masked_store(instruction, operands[0], operands[1], operands[2])
                            : store(instruction, operands[0], operands[1]);
        return {};
      case Code::Read:
        return out_.assign("load " + type_name(dtype, lanes) + ", ptr " + operands[0].name, dtype, lanes);
      case Code::Require:
        require(out_, operands[0].name, instruction.number, [&] { return operands[1].name; });
        return {};
      case Code::Allocate: allocate(instruction, operands[0]); return {};
      case Code::Free: call_service(out_, offsetof(Services, release), ", ptr " + slots_[instruction.slot]); return {};
      case Code::Poll: poll(operands[0].name); return {};
      case Code::Variable:
        operands.insert(operands.begin(), Operand{out_.allocate(type_name(dtype, lanes), 64)});
        [[fallthrough]];
      default: out_.line("store " + operands[1].typed() + ", ptr " + operands[0].name); return operands[0];
    }
  }

  void allocate(const Instruction& instruction, const Operand& elements) {
    const std::string result = out_.allocate("ptr", 8);
    call_service(out_, offsetof(Services, allocate),
                 str(", ptr ", result, ", ", elements.typed(), ", i64 ", size_of(instruction.dtype)));
    slots_[instruction.slot] = out_.assign("load ptr, ptr " + result);
  }

  void poll(const std::string& variable) {
    const std::string due = out_.fresh("due"), done = out_.fresh("polled");
    const std::string steps = out_.assign("add i64 " + out_.assign("load i64, ptr " + variable) + ", 1");
    out_.line("store i64 " + steps + ", ptr " + variable);
    const std::string phase = out_.assign(str("urem i64 ", steps, ", ", kStepsBetweenPolls));
    out_.branch(out_.assign("icmp ne i64 " + phase + ", 0"), done, due, /*false_is_rare=*/true);
    out_.label(due);
    call_service(out_, offsetof(Services, poll), "");
    out_.jump(done);
    out_.label(done);
  }

  void emit_loop(Reg reg, const Instruction& loop) {
    const Operand begin = values_[loop.operands[0]], end = values_[loop.operands[1]];
    const std::string before = out_.fresh("before"), body = out_.fresh("body"), latch = out_.fresh("latch"),
                      after = out_.fresh("after");
    const std::string next = out_.fresh();
    out_.jump(before);
    out_.label(before);
    out_.branch(compare(out_, "slt", begin, end).name, body, after);
    out_.label(body);
    values_[reg] = {out_.assign(str("phi i64 [", begin.name, ", %", before, "], [", next, ", %", latch, "]"))};
    emit(loop.body);
    out_.jump(latch);
    out_.label(latch);
    out_.line(next + " = add nuw nsw i64 " + values_[reg].name + ", 1");
    out_.branch(compare(out_, "slt", {next}, end).name, body, after);
    out_.label(after);
  }

  // Not `inbounds`: lanes that are masked off may point outside the buffer.
  std::string advance(const std::string& pointer, const Instruction& access, const Operand& elements) {
    if (elements.name == "0") return pointer;
    return out_.assign("getelementptr " + type_name(in_memory(access.dtype)) + ", ptr " + pointer + ", " +
                       elements.typed());
  }

  std::string first_element(const Instruction& access, const Operand& offset, int64_t skipped = 0) {
    return advance(advance(slots_[access.slot], access, offset), access,
                   constant(access.number + skipped, DType::Int64));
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

  bool avoids_masks() const { return is_inlined_ || !out_.module.target.has_avx512; }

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
    if (contiguous && !avoids_masks()) {
      masked_store(access, offset, value, active_lanes(access));
    } else if (contiguous && access.active > 1) {
      plain_store(first_element(access, offset), resized(value, access.active, access.active));
    } else {
      for (int lane = 0; lane < access.active; ++lane) {
        plain_store(first_element(access, lane_of(out_, offset, lane), lane * access.stride),
                    lane_of(out_, value, lane));
      }
    }
  }

  FunctionWriter& out_;
  const Kernel& kernel_;
  std::vector<std::string> slots_;
  const bool is_inlined_;
  std::vector<Operand> values_;
};

}  // namespace

void emit_kernel(FunctionWriter& out, const Kernel& kernel, const std::vector<std::string>& slots, bool is_inlined) {
  KernelEmitter(out, kernel, slots, is_inlined).emit(kernel.body);
}

}  // namespace tx::codegen
