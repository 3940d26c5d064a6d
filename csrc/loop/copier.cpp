#include "loop/copier.h"

namespace tx::loop {

Function Copier::run() {
  copy_block(from_.body);
  Function copied = builder_.finish();
  return {std::move(copied.instructions),
          std::move(copied.body),
          from_.slots,
          from_.locals,
          from_.own_slots,
          from_.shards,
          from_.cycles,
          from_.is_fully_unrolled,
          from_.is_outlined,
          from_.sweep};
}

void Copier::copy_block(const Block& block) {
  for (const Reg reg : block) copies_[reg] = copy(reg);
}

Index Copier::address_of(const Instruction& access) {
  return builder_.index_of(copy_of(access.operands[0])) + access.number;
}

Instruction Copier::translated(const Instruction& instruction) {
  Instruction copied{instruction.code,   instruction.dtype, instruction.lanes,  instruction.operands, instruction.op,
                     instruction.number, instruction.slot,  instruction.stride, instruction.active};
  copied.size = instruction.size;
  for (Reg& operand : copied.operands) operand = copy_of(operand);
  const auto translate = [&](std::vector<Slot>& slots) {
    for (Slot& slot : slots) slot = slot_for(slot);
  };
  if (instruction.code == Code::Allocate || instruction.code == Code::Free) copied.slot = slot_for(copied.slot);
  copied.call = instruction.call;
  if (instruction.launch()) {
    Launch launch = *instruction.launch();
    translate(launch.buffers);
    copied.call = std::make_shared<Call>(std::move(launch));
  }
  if (instruction.loop) {
    Loop loop = *instruction.loop;
    translate(loop.carries);
    for (Rotation& rotation : loop.rotations) translate(rotation.ring);
    copied.loop = std::make_shared<Loop>(std::move(loop));
  }
  return copied;
}

Reg Copier::copy(Reg reg) {
  const Instruction& instruction = from_.at(reg);
  if (instruction.is_access()) {
    const bool is_load = instruction.code == Code::Load, is_masked = instruction.operands.size() > (is_load ? 1 : 2);
    const Index address = address_of(instruction) + Index{.per_lane = instruction.stride};
    const Lanes lanes{instruction.lanes, instruction.active, is_masked ? copy_of(instruction.operands.back()) : kNone};
    if (is_load) return builder_.load(slot_for(instruction.slot), instruction.dtype, address, lanes, lanes.mask, true);
    builder_.store(slot_for(instruction.slot), address, lanes, copy_of(instruction.operands[1]));
    return kNone;
  }
  Instruction copied = translated(instruction);
  if (copied.code == Code::Apply) return builder_.apply(copied.op, std::move(copied.operands), copied.dtype);
  if (copied.is_pure()) return builder_.pure(std::move(copied));
  if (!copied.is_control()) return builder_.ordered(std::move(copied));
  copies_[reg] = builder_.open(std::move(copied));
  copy_block(instruction.body);
  if (!instruction.otherwise.empty()) {
    builder_.open_otherwise();
    copy_block(instruction.otherwise);
  }
  builder_.close();
  return copies_[reg];
}

}  // namespace tx::loop
