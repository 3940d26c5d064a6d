#include <map>
#include <set>

#include "loop/copier.h"
#include "loop/passes.h"

namespace tx::loop {
namespace {

// A loop's only store to a buffer, and the loads before it that read what it stored one step earlier.
struct Recurrence {
  Reg store;
  std::vector<Reg> loads;
  bool is_sunk;  // it is always to one element, which nothing else reads, so the last step's store is enough
  Reg variable = kNone;
};

class StoreForwarder : public Copier {
 public:
  using Copier::Copier;

 private:
  Index old_address(Reg access) const {
    return index_of(from_, from_.at(access).operands[0]) + from_.at(access).number;
  }

  std::vector<Recurrence> find_recurrences(Reg loop) const {
    const Block& body = from_.at(loop).body;
    std::set<Reg> inside;
    std::map<Slot, int> writes, uses;
    for_each_instruction(from_, {loop}, [&](Reg reg, const Instruction& instruction) {
      if (reg != loop) inside.insert(reg);
      for (const Slot slot : slots_written_by(instruction)) ++writes[slot];
      for (const Slot slot : reg == loop ? std::vector<Slot>{} : slots_of(instruction)) ++uses[slot];
    });
    std::vector<Recurrence> found;
    for (const Reg reg : body) {
      const Instruction& store = from_.at(reg);
      if (store.code != Code::Store || store.lanes > 1 || writes[store.slot] != 1) continue;
      const Index address = old_address(reg);
      if (std::ranges::any_of(address.terms, [&](const auto& term) { return inside.contains(term.first); })) continue;
      const int64_t step = address.factor_of(loop);
      std::vector<Reg> loads;
      std::copy_if(body.begin(), std::ranges::find(body, reg), std::back_inserter(loads), [&](Reg other) {
        const Instruction& load = from_.at(other);
        return load.code == Code::Load && load.slot == store.slot && load.lanes == 1 && load.dtype == store.dtype &&
               old_address(other) + step == address;
      });
      if (!loads.empty()) found.push_back({reg, loads, step == 0 && uses[store.slot] == 1 + std::ssize(loads)});
    }
    return found;
  }

  Index address_at(Reg access, Reg loop, Reg counter) {
    const Index before = old_address(access);
    Index address{before.constant};
    for (const auto& [term, factor] : before.terms)
      address = address + builder_.index_of(term == loop ? counter : copy_of(term)) * factor;
    return address;
  }

  Reg copy(Reg reg) override {
    const Instruction& instruction = from_.at(reg);
    if (const auto found = forwarded_.find(reg); found != forwarded_.end()) {
      const Recurrence& recurrence = *found->second;
      if (instruction.code == Code::Load) return builder_.read(recurrence.variable);
      builder_.write(recurrence.variable, copy_of(instruction.operands[1]));
      if (recurrence.is_sunk) return kNone;
    }
    // In a wavefront, an earlier lane may still have to write what the first step reads.
    const bool is_plain = instruction.code == Code::For && !instruction.loop->skew &&
                          instruction.loop->sharing == Sharing::Never && instruction.loop->lanes == 1;
    return is_plain ? copy_loop(reg) : Copier::copy(reg);
  }

  Reg copy_loop(Reg loop) {
    std::vector<Recurrence> recurrences = find_recurrences(loop);
    const Reg begin = copy_of(from_.at(loop).operands[0]), end = copy_of(from_.at(loop).operands[1]);
    for (Recurrence& recurrence : recurrences) {
      const Instruction& store = from_.at(recurrence.store);
      recurrence.variable = builder_.variable(builder_.constant(0, store.dtype));
      builder_.branch(builder_.less(begin, end), [&] {
        const Index first = address_at(recurrence.loads[0], loop, begin);
        builder_.write(recurrence.variable, builder_.load(store.slot, store.dtype, first, {}, kNone, true));
      });
      forwarded_[recurrence.store] = &recurrence;
      for (const Reg load : recurrence.loads) forwarded_[load] = &recurrence;
    }
    const Reg copied = Copier::copy(loop);
    for (const Recurrence& recurrence : recurrences) {
      if (!recurrence.is_sunk) continue;
      builder_.branch(builder_.less(begin, end), [&] {
        const Index last = address_at(recurrence.store, loop, begin);
        builder_.store(from_.at(recurrence.store).slot, last, {}, builder_.read(recurrence.variable));
      });
    }
    return copied;
  }

  std::map<Reg, const Recurrence*> forwarded_;
};

}  // namespace

void forward_stores(Program& program) {
  FunctionBuilder builder;
  program.entry = StoreForwarder(program.entry, builder).run();
}

}  // namespace tx::loop
