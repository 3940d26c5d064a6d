#include "storage/guard_storage.h"

#include <utility>

#include "runtime/guards.h"

namespace tx::storage {
namespace {

using namespace loop;

// One before and after each of the planner's moments.
Block with_inspections(Function& entry, const Block& block) {
  Block inspected;
  const auto inspect = [&] {
    inspected.push_back(static_cast<Reg>(entry.instructions.size()));
    entry.instructions.push_back({.code = Code::Call, .call = std::make_shared<Call>(Inspect{})});
  };
  inspect();
  bool is_in_run = false;
  for (const Reg reg : block) {
    const bool is_control = entry.at(reg).is_control(), stands_alone = is_control || entry.at(reg).call;
    if ((stands_alone || entry.at(reg).code == Code::LeaveUnless) && std::exchange(is_in_run, false)) inspect();
    is_in_run |= !stands_alone && !slots_of(entry.at(reg)).empty();
    for (Block Instruction::* inner : {&Instruction::body, &Instruction::otherwise}) {
      if (!is_control || (entry.at(reg).*inner).empty()) continue;
      Block changed = with_inspections(entry, Block(entry.at(reg).*inner));
      entry.instructions[reg].*inner = std::move(changed);
    }
    inspected.push_back(reg);
    if (stands_alone) inspect();
  }
  if (is_in_run) inspect();
  return inspected;
}

}  // namespace

void guard_storage(Program& program) {
  for (Buffer& buffer : program.buffers) {
    if (buffer.space == Space::Registers) buffer.space = Space::Arena;
  }
  program.entry.body = with_inspections(program.entry, program.entry.body);
  program.guard_bytes = runtime::kGuardBytes;
}

}  // namespace tx::storage
