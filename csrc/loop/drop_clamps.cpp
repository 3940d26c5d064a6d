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
    Size lowest, size;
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
    const Reg index = check->index, size = builder_.integer(check->size);
    if (place_ == Place::InLoop && check->lowest == check->size * -1) {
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
    if (operand(lower, 1) != index || builder_.at(index).dtype != DType::Int64) return std::nullopt;
    const auto lowest = size_in(operand(lower, 0)), size = size_in(operand(upper, 1));
    return lowest && size && !surely_at_most(*size, 0) ? std::optional(Checked{index, *lowest, *size}) : std::nullopt;
  }

  // Its value, if that is the same throughout a run.
  std::optional<Size> size_in(Reg reg) const {
    const Index index = builder_.index_of(reg);
    Size size = index.constant;
    for (const auto& [term, factor] : index.terms) {
      if (builder_.at(term).code != Code::Size) return std::nullopt;
      size += builder_.at(term).size * factor;
    }
    return size;
  }

  const Checked* check_of(Reg index, SizeRange range) const {
    const auto found = std::ranges::find_if(checked_, [&](const Checked& check) {
      return check.index == index && surely_at_most(range.lowest, check.lowest) &&
             surely_at_most(check.size - 1, range.highest);
    });
    return found == checked_.end() ? nullptr : &*found;
  }

  // The index, if it is known to be in [0, highest]. It may be select(x < 0, x + size, x).
  Reg unclamped(Reg index, const Size& highest) const {
    if (check_of(index, {0, highest})) return index;
    if (!is(index, Op::Select) || !is(operand(index, 0), Op::Lt) || !is(operand(index, 1), Op::Add)) return kNone;
    const Reg test = operand(index, 0), sum = operand(index, 1), given = operand(index, 2);
    const bool wraps = operand(test, 0) == given && builder_.known(operand(test, 1)) == 0 && operand(sum, 0) == given &&
                       size_in(operand(sum, 1)) == highest + 1;
    const Checked* check = wraps ? check_of(given, {-highest - 1, highest}) : nullptr;
    return !check ? kNone : check->position != kNone && check->size == highest + 1 ? check->position : index;
  }

  Index address_of(const Instruction& access) override {
    Index address = Copier::address_of(access);
    for (const auto& [term, factor] : std::map(address.terms)) {
      if (!is(term, Op::Min) || !is(operand(term, 0), Op::Max)) continue;
      const Reg raised = operand(term, 0);
      const auto highest = size_in(operand(term, 1));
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
