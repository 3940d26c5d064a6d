#include <map>
#include <set>

#include "loop/copier.h"
#include "loop/passes.h"

namespace tx::loop {
namespace {

using Element = std::pair<Slot, int64_t>;

// How the entry uses one buffer.
struct Usage {
  bool is_by_elements = true;  // each access is of one element, at a constant position
  bool needs_memory = false;
  std::map<int64_t, DType> elements;
  std::vector<const Block*> scope;  // the blocks that hold all its accesses, outermost first
};

class ScalarPromoter : public Copier {
 public:
  ScalarPromoter(const Program& program, FunctionBuilder& builder)
      : Copier(program.entry, builder), usages_(program.buffers.size()) {
    std::vector<const Block*> path;
    survey(from_.body, path);
    for (Slot slot = 0; slot < std::ssize(usages_); ++slot) {
      const Buffer& buffer = program.buffers[slot];
      Usage& usage = usages_[slot];
      usage.is_by_elements &= buffer.space == Space::Registers ||
                              (buffer.space == Space::Caller && buffer.type.elements() == 1 && buffer.is_sized);
      usage.needs_memory |= buffer.space != Space::Registers;
      if (usage.is_by_elements && !usage.needs_memory && !usage.scope.empty())
        declared_[usage.scope.back()].push_back(slot);
    }
  }

  void copy_block(const Block& block) override {
    for (const Slot slot : declared_[&block]) {
      for (const auto& [position, dtype] : usages_[slot].elements) {
        variables_[{slot, position}] = builder_.variable(builder_.constant(0, dtype));
      }
    }
    levels_.push_back({&block});
    Copier::copy_block(block);
    levels_.pop_back();
  }

 private:
  // An open block, and the values that elements are known to have at its end.
  struct Level {
    const Block* block;
    std::map<Element, Reg> values;
  };

  // Returns the slots that the block writes.
  std::set<Slot> survey(const Block& block, std::vector<const Block*>& path) {
    std::set<Slot> written;
    path.push_back(&block);
    for (const Reg reg : block) {
      const Instruction& instruction = from_.at(reg);
      for (const Slot slot : slots_written_by(instruction)) written.insert(slot);
      if (instruction.is_control()) {
        std::set<Slot>& inside = written_[reg] = survey(instruction.body, path);
        inside.merge(survey(instruction.otherwise, path));
        written.insert(inside.begin(), inside.end());
      } else if (instruction.is_access()) {
        note_access(instruction, path);
      } else {
        for (const Slot slot : slots_of(instruction)) usages_[slot].needs_memory = true;
      }
    }
    path.pop_back();
    return written;
  }

  void note_access(const Instruction& access, const std::vector<const Block*>& path) {
    Usage& usage = usages_[access.slot];
    const Index offset = index_of(from_, access.operands[0]) + access.number;
    usage.is_by_elements &= access.lanes == 1 && offset.terms.empty();
    if (!usage.is_by_elements) return;
    usage.is_by_elements = usage.elements.emplace(offset.constant, access.dtype).first->second == access.dtype;
    if (usage.scope.empty()) usage.scope = path;
    usage.scope.erase(std::ranges::mismatch(usage.scope, path).in1, usage.scope.end());
  }

  void forget(Slot slot) {
    for (Level& level : levels_)
      level.values.erase(level.values.lower_bound({slot, INT64_MIN}), level.values.lower_bound({slot + 1, INT64_MIN}));
  }

  Reg copy(Reg reg) override {
    const Instruction& instruction = from_.at(reg);
    if (instruction.is_control()) return copy_control(reg);
    if (!instruction.is_access() || !usages_[instruction.slot].is_by_elements) {
      for (const Slot slot : slots_written_by(instruction)) forget(slot);
      return Copier::copy(reg);
    }
    const Element element{instruction.slot, index_of(from_, instruction.operands[0]).constant + instruction.number};
    if (instruction.code == Code::Load) return value_of(element, instruction.dtype);
    const Reg value = copy_of(instruction.operands[1]);
    usages_[element.first].needs_memory ? builder_.store(element.first, {element.second}, {}, value)
                                        : builder_.write(variables_.at(element), value);
    for (Level& level : levels_) level.values.erase(element);
    levels_.back().values[element] = value;
    return kNone;
  }

  Reg copy_control(Reg reg) {
    // A later step sees what an earlier one wrote.
    if (from_.at(reg).loop) std::ranges::for_each(written_[reg], [&](Slot slot) { forget(slot); });
    owners_.push_back(reg);
    const Reg copied = Copier::copy(reg);
    owners_.pop_back();
    return copied;
  }

  Reg value_of(const Element& element, DType dtype) {
    for (const Level& level : levels_) {
      if (const auto found = level.values.find(element); found != level.values.end()) return found->second;
    }
    // It is read before the loops and branches that do not write it.
    const Usage& usage = usages_[element.first];
    const int outermost = usage.needs_memory ? 0 : static_cast<int>(usage.scope.size()) - 1;
    int level = builder_.level();
    while (level > outermost && !written_[owners_[level - 1]].contains(element.first)) --level;
    const Instruction read =
        usage.needs_memory
            ? Instruction{Code::Load, dtype, 1, {builder_.constant(0)}, Op::Copy, element.second, element.first}
            : Instruction{Code::Read, dtype, 1, {variables_.at(element)}};
    return levels_[level].values[element] = builder_.ordered(read, level);
  }

  std::vector<Usage> usages_;
  std::map<const Block*, std::vector<Slot>> declared_;
  std::map<Reg, std::set<Slot>> written_;  // by each loop and branch
  std::map<Element, Reg> variables_;
  std::vector<Level> levels_;
  std::vector<Reg> owners_;  // of the levels after the first
};

}  // namespace

void promote_scalars(Program& program) {
  FunctionBuilder builder;
  program.entry = ScalarPromoter(program, builder).run();
  // A carry that has become a variable would otherwise still count as memory that the loop uses.
  std::set<Slot> used;
  for (const Instruction& instruction : program.entry.instructions) {
    for (const Slot slot : instruction.loop ? std::vector<Slot>{} : slots_of(instruction)) used.insert(slot);
  }
  for (Instruction& instruction : program.entry.instructions) {
    if (!instruction.loop) continue;
    Loop loop = *instruction.loop;
    std::erase_if(loop.carries, [&](Slot slot) { return !used.contains(slot); });
    instruction.loop = std::make_shared<Loop>(std::move(loop));
  }
}

}  // namespace tx::loop
