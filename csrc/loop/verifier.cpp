#include "loop/verifier.h"

#include "support/error.h"

namespace tx::loop {
namespace {

class FunctionVerifier {
 public:
  FunctionVerifier(const Program& program, const Function& function, size_t slots)
      : program_(program), function_(function), slots_(slots), is_in_scope_(function.instructions.size()) {}

  void verify(const Block& block, bool is_of_while = false) {
    int exits = 0;
    for (const Reg reg : block) {
      const Instruction& instruction = function_.at(reg);
      for (const Reg operand : instruction.operands) {
        TX_ASSERT(operand >= 0 && is_in_scope_[operand], "r", reg, " reads r", operand, " outside its scope");
      }
      for (const Slot slot : slots_of(instruction)) {
        TX_ASSERT(slot >= 0 && static_cast<size_t>(slot) < slots_, "r", reg, " names no buffer");
      }
      TX_ASSERT(has_right_types(instruction), "the operands of r", reg, " have the wrong types");
      exits += instruction.code == Code::LeaveUnless;
      is_in_scope_[reg] = true;
      verify(instruction.body, instruction.code == Code::While);
      verify(instruction.otherwise);
      is_in_scope_[reg] = !instruction.is_control();
    }
    TX_ASSERT(exits == is_of_while, "a block has ", exits, " exits");
    for (const Reg reg : block) is_in_scope_[reg] = false;
  }

 private:
  bool has_right_types(const Instruction& instruction) const {
    const auto operand = [&](size_t k) -> const Instruction& { return function_.at(instruction.operands.at(k)); };
    const auto is = [&](size_t k, DType dtype, int lanes = 1) {
      return operand(k).dtype == dtype && operand(k).lanes == lanes;
    };
    const auto is_own_type = [&](size_t k) { return is(k, instruction.dtype, instruction.lanes); };
    const auto is_access = [&](size_t mask) {
      return (is(0, DType::Int64) || is(0, DType::Int64, instruction.lanes)) &&
             (instruction.operands.size() == mask || is(mask, DType::Bool, instruction.lanes));
    };
    const size_t count = instruction.operands.size();
    switch (instruction.code) {
      case Code::Splat: return is(0, instruction.dtype);
      case Code::Shift: return is_own_type(0) && is_own_type(1);
      case Code::Apply:
        return is(instruction.op == Op::Select, operand(count - 1).dtype, instruction.lanes) &&
               operand(0).lanes == instruction.lanes && operand(count - 1).lanes == instruction.lanes;
      case Code::Load: return is_access(1);
      case Code::Store: return is_access(2) && is_own_type(1);
      case Code::Variable: return is_own_type(0);
      case Code::Read: return operand(0).code == Code::Variable && is_own_type(0);
      case Code::Write: return operand(0).code == Code::Variable && is_own_type(0) && is_own_type(1);
      case Code::For: return instruction.loop && is(0, DType::Int64) && is(1, DType::Int64);
      case Code::While: return bool(instruction.loop);
      case Code::LeaveUnless:
      case Code::If: return is(0, DType::Bool);
      case Code::Require: return is(0, DType::Bool) && is(1, DType::Int64);
      case Code::Call: return !instruction.launch() || instruction.launch()->kernel < std::ssize(program_.kernels);
      default: return true;
    }
  }

  const Program& program_;
  const Function& function_;
  const size_t slots_;
  std::vector<bool> is_in_scope_;
};

}  // namespace

void verify(const Program& program) {
  FunctionVerifier(program, program.entry, program.buffers.size()).verify(program.entry.body);
  for (const Function& kernel : program.kernels) {
    FunctionVerifier(program, kernel, kernel.slots + kernel.locals.size()).verify(kernel.body);
  }
}

}  // namespace tx::loop
