#include "loop/function.h"

#include <algorithm>
#include <map>

namespace tx::loop {
namespace {

std::vector<Slot> slots_of(const Call& call) {
  std::vector<Slot> slots;
  match(
      call, [&](const MatrixProduct& product) { slots = {product.result, product.left.buffer, product.right.buffer}; },
      [&](const Ordering& ordering) { slots = {ordering.positions, ordering.keys}; },
      [&](const Tile& tile) { slots = {tile.stored, tile.plain.buffer}; }, [](const Inspect&) {},
      [&](const StreamedLaunch& launch) {
        for (const StreamInput& input : launch.inputs) slots.insert(slots.end(), {input.source, input.storage});
        for (const Launch& variant : launch.variants)
          slots.insert(slots.end(), variant.buffers.begin(), variant.buffers.end());
      },
      [&](const auto& other) { slots = other.buffers; });
  return slots;
}

}  // namespace

bool uses_sizes(const Function& function) {
  return std::ranges::any_of(function.instructions, [](const Instruction& x) { return x.code == Code::Size; }) ||
         std::ranges::any_of(function.locals, [](const Type& type) { return type.shape.is_symbolic(); });
}

std::vector<Slot> slots_of(const Instruction& instruction) {
  if (instruction.call) return slots_of(*instruction.call);
  if (instruction.loop) {
    std::vector<Slot> slots = instruction.loop->carries;
    for (const Rotation& rotation : instruction.loop->rotations)
      slots.insert(slots.end(), rotation.ring.begin(), rotation.ring.end());
    return slots;
  }
  const bool has_slot = instruction.is_access() || instruction.code == Code::Allocate || instruction.code == Code::Free;
  return has_slot ? std::vector{instruction.slot} : std::vector<Slot>{};
}

std::vector<Slot> slots_written_by(const Instruction& instruction) {
  if (instruction.code == Code::Load || (instruction.loop && instruction.loop->rotations.empty())) return {};
  std::vector<Slot> slots = slots_of(instruction);
  if (const Launch* launch = instruction.launch(); launch && !launch->writes_all) slots.resize(1);
  return slots;
}

std::vector<Slot> slots_inside(const Function& function, const Instruction& loop) {
  std::map<Slot, int> uses;
  for_each_instruction(function, loop.body, [&](Reg, const Instruction& instruction) {
    for (const Slot slot : slots_of(instruction)) ++uses[slot];
  });
  for_each_instruction(function, function.body, [&](Reg, const Instruction& instruction) {
    for (const Slot slot : slots_of(instruction)) {
      if (const auto found = uses.find(slot); found != uses.end() && --found->second < 0) uses.erase(found);
    }
  });
  std::vector<Slot> slots;
  for (const auto& [slot, count] : uses) slots.push_back(slot);
  return slots;
}

}  // namespace tx::loop
