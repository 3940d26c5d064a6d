#include <utility>

#include "loop/copier.h"
#include "loop/passes.h"

namespace tx::loop {
namespace {

class ClampDropper : public Copier {
 public:
  using Copier::Copier;

  void copy_block(const Block& block) override {
    const size_t before = checked_.size();
    Copier::copy_block(block);
    checked_.resize(before);
  }

 private:
  enum class Place { Outside, InLoop, InLanes };

  struct Checked {
    Reg index;
    Range range;
    Reg position = kNone;  // if set, the index counted from the front
  };

  bool is(Reg reg, Op op) const { return builder_.at(reg).code == Code::Apply && builder_.at(reg).op == op; }
  Reg operand(Reg reg, size_t k) const { return builder_.at(reg).operands[k]; }

  Reg copy(Reg reg) override {
    const Instruction& instruction = from_.at(reg);
    if (instruction.code == Code::Require) return copy_check(reg);
    if (!instruction.loop) return Copier::copy(reg);
    const Place outer =
        std::exchange(place_, place_ == Place::InLanes || instruction.loop->lanes > 1 ? Place::InLanes : Place::InLoop);
    const Reg copied = Copier::copy(reg);
    place_ = outer;
    return copied;
  }

  Reg copy_check(Reg reg) {
    std::optional<Checked> check = as_index_check(copy_of(from_.at(reg).operands[0]));
    if (!check) return Copier::copy(reg);
    const Reg index = check->index, size = builder_.constant(check->range.highest + 1);
    if (place_ == Place::InLoop && check->range.lowest == ~check->range.highest) {
      const Reg position = builder_.variable(index);
      const Reg is_plain = builder_.apply(Op::And, builder_.apply(Op::Le, {builder_.constant(0), index}, DType::Bool),
                                          builder_.less(index, size));
      builder_.open({Code::If, DType::Bool, 1, {builder_.apply(Op::Not, {is_plain}, DType::Bool)}, Op::Copy, 1});
      Copier::copy(reg);
      builder_.write(position, builder_.apply(Op::Add, index, size));
      builder_.close();
      check->position = builder_.read(position);
    } else {
      Copier::copy(reg);
    }
    checked_.push_back(*check);
    return kNone;
  }

  // lowest <= index & index < size
  std::optional<Checked> as_index_check(Reg flag) const {
    if (!is(flag, Op::And) || !is(operand(flag, 0), Op::Le) || !is(operand(flag, 1), Op::Lt)) return std::nullopt;
    const Reg lower = operand(flag, 0), upper = operand(flag, 1), index = operand(upper, 0);
    const auto lowest = builder_.known(operand(lower, 0)), size = builder_.known(operand(upper, 1));
    const bool is_index = lowest && size > 0 && operand(lower, 1) == index && builder_.at(index).dtype == DType::Int64;
    return is_index ? std::optional(Checked{index, {*lowest, *size - 1}}) : std::nullopt;
  }

  const Checked* check_of(Reg index, Range range) const {
    const auto found = std::ranges::find_if(checked_, [&](const Checked& check) {
      return check.index == index && check.range.lowest >= range.lowest && check.range.highest <= range.highest;
    });
    return found == checked_.end() ? nullptr : &*found;
  }

  // The index, if it is known to be in [0, highest]. It may be select(x < 0, x + size, x).
  Reg unclamped(Reg index, int64_t highest) const {
    if (check_of(index, {0, highest})) return index;
    if (!is(index, Op::Select) || !is(operand(index, 0), Op::Lt) || !is(operand(index, 1), Op::Add)) return kNone;
    const Reg test = operand(index, 0), sum = operand(index, 1), given = operand(index, 2);
    const bool wraps = operand(test, 0) == given && builder_.known(operand(test, 1)) == 0 && operand(sum, 0) == given &&
                       builder_.known(operand(sum, 1)) == highest + 1;
    const Checked* check = wraps ? check_of(given, {-highest - 1, highest}) : nullptr;
    return !check ? kNone : check->position != kNone && check->range.highest == highest ? check->position : index;
  }

  Index address_of(const Instruction& access) override {
    Index address = Copier::address_of(access);
    for (const auto& [term, factor] : std::map(address.terms)) {
      if (!is(term, Op::Min) || !is(operand(term, 0), Op::Max)) continue;
      const Reg raised = operand(term, 0);
      const auto highest = builder_.known(operand(term, 1));
      const Reg index =
          highest && builder_.known(operand(raised, 1)) == 0 ? unclamped(operand(raised, 0), *highest) : kNone;
      if (index != kNone) address = address + (builder_.index_of(index) + Index::of(term) * -1) * factor;
    }
    return address;
  }

  std::vector<Checked> checked_;  // by the checks that have passed
  Place place_ = Place::Outside;
};

}  // namespace

void drop_clamps(Program& program) {
  FunctionBuilder builder;
  program.entry = ClampDropper(program.entry, builder).run();
}

}  // namespace tx::loop
