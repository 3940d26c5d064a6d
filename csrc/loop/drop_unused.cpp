#include "loop/passes.h"

namespace tx::loop {
namespace {

class Sweeper {
 public:
  explicit Sweeper(Function& function) : function_(function), is_needed_(function.instructions.size()) {}

  void run() {
    note(function_.body, kNone);
    while (!pending_.empty()) {
      const Reg reg = pending_.back();
      pending_.pop_back();
      for (const Reg operand : function_.at(reg).operands) need(operand);
      for (const Reg other : needed_with_[reg]) need(other);
    }
    sweep(function_.body);
  }

 private:
  void need(Reg reg) {
    if (reg != kNone && !is_needed_[reg]) is_needed_[reg] = true, pending_.push_back(reg);
  }

  // A write is needed with its variable, and a block's owner with anything in it. A While may never end, so it stays.
  void note(const Block& block, Reg owner) {
    for (const Reg reg : block) {
      const Instruction& instruction = function_.at(reg);
      const Code code = instruction.code;
      needed_with_[reg].push_back(owner);
      if (code == Code::Write) needed_with_[instruction.operands[0]].push_back(reg);
      const bool rotates = instruction.loop && !instruction.loop->rotations.empty();
      if (code == Code::Store || code == Code::LeaveUnless || code >= Code::Require || rotates) need(reg);
      note(instruction.body, reg);
      note(instruction.otherwise, reg);
    }
  }

  void sweep(Block& block) {
    std::erase_if(block, [&](Reg reg) { return !is_needed_[reg]; });
    for (const Reg reg : block) {
      sweep(function_.instructions[reg].body);
      sweep(function_.instructions[reg].otherwise);
    }
  }

  Function& function_;
  std::vector<bool> is_needed_;
  std::vector<std::vector<Reg>> needed_with_{is_needed_.size()};
  std::vector<Reg> pending_;
};

}  // namespace

void drop_unused(Function& function) { Sweeper(function).run(); }

}  // namespace tx::loop
