#include "loop/packet_writer.h"

#include <utility>

#include "ir/type_rules.h"
#include "support/error.h"

namespace tx::loop {
namespace {

class VaryingFinder {
 public:
  VaryingFinder(const Function& function, const std::set<Slot>& own) : function_(function), own_(own) {}

  std::set<Reg> run(Reg loop) {
    varying_ = {loop};
    for (size_t before = 0; std::exchange(before, varying_.size()) != varying_.size();)
      visit(function_.at(loop).body, loop);
    return std::move(varying_);
  }

 private:
  // `divergence` is the innermost loop or branch around that only some lanes may be in.
  void visit(const Block& block, Reg divergence) {
    for (const Reg reg : block) {
      const Instruction& instruction = function_.at(reg);
      const bool varies =
          std::ranges::any_of(instruction.operands, [&](Reg operand) { return varying_.contains(operand); });
      if (varies || (instruction.is_access() && own_.contains(instruction.slot)) ||
          (instruction.loop && instruction.loop->skew)) {
        varying_.insert(reg);
      }
      if (instruction.code == Code::Variable) declared_under_[reg] = divergence;
      if (instruction.code == Code::Write) {
        const auto declared = declared_under_.find(instruction.operands[0]);
        if (varies || declared == declared_under_.end() || declared->second != divergence)
          varying_.insert(instruction.operands[0]);
      }
      if (instruction.code == Code::While && std::ranges::any_of(instruction.body, [&](Reg inner) {
            return function_.at(inner).code == Code::LeaveUnless && varying_.contains(inner);
          })) {
        varying_.insert(reg);
      }
      for (const Block* inner : {&instruction.body, &instruction.otherwise})
        visit(*inner, varying_.contains(reg) ? reg : divergence);
    }
  }

  const Function& function_;
  const std::set<Slot>& own_;
  std::set<Reg> varying_;
  std::map<Reg, Reg> declared_under_;
};

}  // namespace

std::set<Reg> find_varying(const Function& function, Reg loop, const std::set<Slot>& own) {
  return VaryingFinder(function, own).run(loop);
}

void PacketWriter::write(Reg loop, Reg first, Reg end) {
  values_[loop] = {first, 1};
  if (end != kNone) mask_ = parts_of(less(values_[loop], {end}));
  write(from_.at(loop).body);
}

PacketWriter::Wide PacketWriter::value_of(Reg reg) const {
  const auto found = values_.find(reg);
  return found == values_.end() ? Wide{outer_[reg]} : found->second;
}

PacketWriter::Parts PacketWriter::parts_of(const Wide& value) {
  if (!value.parts.empty()) return value.parts;
  Parts parts;
  for (int copy = 0; copy < shape_.copies; ++copy) {
    const Index lanes{copy * shape_.lanes * value.stride, value.stride, {{value.first, 1}}};
    parts.push_back(value.stride ? builder_.value_of(lanes, shape_.lanes) : builder_.splat(value.first, shape_.lanes));
  }
  return parts;
}

PacketWriter::Wide PacketWriter::apply(Op op, const std::vector<Wide>& operands, DType result) {
  const Wide &left = operands[0], &right = operands.back();
  std::vector<Reg> firsts;
  for (const Wide& operand : operands) firsts.push_back(operand.first);
  if (std::ranges::all_of(operands, &Wide::is_uniform)) return {builder_.apply(op, firsts, result)};
  if (left.parts.empty() && right.parts.empty()) {
    // Beyond this, a stride times a lane could overflow.
    constexpr int64_t kLargestStride = int64_t{1} << 28;
    const Wide& scale = left.is_uniform() ? left : right;
    const int64_t factor = scale.is_uniform() ? builder_.known(scale.first).value_or(INT64_MAX) : INT64_MAX;
    std::optional<int64_t> stride;
    if (op == Op::Add || op == Op::Sub)
      stride = op == Op::Add ? left.stride + right.stride : left.stride - right.stride;
    if (op == Op::Neg) stride = -left.stride;
    if (op == Op::Mul && factor > -kLargestStride && factor < kLargestStride)
      stride = (left.stride + right.stride) * factor;
    if (stride && std::abs(*stride) < kLargestStride) return {builder_.apply(op, firsts, result), *stride};
  }
  std::vector<Parts> all;
  for (const Wide& operand : operands) all.push_back(parts_of(operand));
  Wide applied;
  for (int copy = 0; copy < shape_.copies; ++copy) {
    std::vector<Reg> vectors;
    for (const Parts& parts : all) vectors.push_back(parts[copy]);
    applied.parts.push_back(builder_.apply(op, std::move(vectors), result));
  }
  if (result == DType::Int64) keep_unwrapped(op, operands, applied);
  return applied;
}

void PacketWriter::keep_unwrapped(Op op, const std::vector<Wide>& operands, Wide& result) {
  if (op == Op::Select && operands[1].parts.empty() && operands[2].parts.empty() && operands[2].stride == 1 &&
      operands[1].stride == 1) {
    result.first = operands[2].first, result.stride = 1;
    result.wraps = combine(Op::Max, operands[0], DType::Bool);
  }
  for (int side = 0; op == Op::Add && side < 2; ++side) {
    const Wide &index = operands[side], &shift = operands[1 - side];
    if (index.wraps == kNone || !shift.is_uniform()) continue;
    result.first = builder_.apply(Op::Add, index.first, shift.first), result.stride = 1;
    result.wraps = index.wraps;
  }
}

Reg PacketWriter::combine(Op combiner, const Wide& value, DType dtype) {
  if (value.is_uniform()) return value.first;
  const Wide identity{builder_.constant(identity_of(combiner, dtype), dtype)};
  const Parts parts = parts_of(mask_.empty() ? value : apply(Op::Select, {{.parts = mask_}, value, identity}, dtype));
  Reg total = parts[0];
  for (size_t k = 1; k < parts.size(); ++k) total = builder_.apply(combiner, total, parts[k]);
  return builder_.across(combiner, total);
}

PacketWriter::Parts PacketWriter::narrowed(const Wide& flag) {
  return parts_of(mask_.empty() ? flag : apply(Op::And, {{.parts = mask_}, flag}, DType::Bool));
}

void PacketWriter::write(const Block& block) {
  for (const Reg reg : block) values_[reg] = write(reg, from_.at(reg));
}

void PacketWriter::write_masked(const Block& block, Parts mask) {
  if (block.empty()) return;
  const Parts outer = std::exchange(mask_, {});
  const Reg is_any_active = combine(Op::Max, {.parts = mask}, DType::Bool);
  mask_ = std::move(mask);
  builder_.branch(is_any_active, [&] { write(block); });
  mask_ = outer;
}

PacketWriter::Wide PacketWriter::write(Reg reg, const Instruction& instruction) {
  std::vector<Wide> operands;
  for (const Reg operand : instruction.operands) operands.push_back(value_of(operand));
  Wide result;
  switch (instruction.code) {
    case Code::Apply: return apply(instruction.op, operands, instruction.dtype);
    case Code::Load:
    case Code::Store: return access(instruction);
    case Code::Variable:
      declared_under_[reg] = mask_;
      if (!varying_.contains(reg)) return {builder_.variable(operands[0].first)};
      for (const Reg part : parts_of(operands[0])) result.parts.push_back(builder_.variable(part));
      break;
    case Code::Read:
      if (operands[0].is_uniform()) return {builder_.read(operands[0].first)};
      for (const Reg part : operands[0].parts) result.parts.push_back(builder_.read(part));
      break;
    case Code::Write: assign(instruction.operands[0], operands[1]); break;
    case Code::Require: require(instruction); break;
    case Code::For: write_for(reg, instruction); break;
    case Code::While: write_while(reg, instruction); break;
    case Code::If: write_if(instruction); break;
    case Code::LeaveUnless: {
      const bool diverges = !running_.back().empty();
      builder_.ordered({Code::LeaveUnless, DType::Bool, 1, {combine(Op::Max, operands[0], DType::Bool)}});
      if (diverges) mask_ = narrowed(operands[0]);
      for (size_t k = 0; k < running_.back().size(); ++k) builder_.write(running_.back()[k], mask_[k]);
      break;
    }
    default: TX_ASSERT(false, "r", reg, " cannot run in lanes");
  }
  return result;
}

PacketWriter::Wide PacketWriter::access(const Instruction& instruction) {
  Wide offset = apply(Op::Add, {value_of(instruction.operands[0]), integer(instruction.number)}, DType::Int64);
  if (own_.contains(instruction.slot)) {
    const Wide element = apply(Op::Mul, {offset, integer(shape_.interleaving)}, DType::Int64);
    offset = apply(Op::Add, {element, {builder_.constant(0), 1}}, DType::Int64);
  }
  const bool is_load = instruction.code == Code::Load;
  if (offset.wraps != kNone && is_load) {
    Wide loaded;
    Parts variables;
    for (const Reg zeros : parts_of({builder_.constant(0, instruction.dtype)}))
      variables.push_back(builder_.variable(zeros));
    const auto load_at = [&](const Wide& where) {
      const Parts parts = access(instruction, where).parts;
      for (int copy = 0; copy < shape_.copies; ++copy) builder_.write(variables[copy], parts[copy]);
    };
    builder_.branch(offset.wraps, [&] { load_at(offset); }, [&] { load_at({offset.first, offset.stride}); });
    for (const Reg variable : variables) loaded.parts.push_back(builder_.read(variable));
    return loaded;
  }
  if (offset.is_uniform() && is_load) {
    return {builder_.load(instruction.slot, instruction.dtype, builder_.index_of(offset.first), {}, kNone, true)};
  }
  if (offset.is_uniform()) offset.parts = parts_of(offset);
  return access(instruction, offset);
}

PacketWriter::Wide PacketWriter::access(const Instruction& instruction, const Wide& offset) {
  const bool is_load = instruction.code == Code::Load;
  const Parts values = is_load ? Parts{} : parts_of(value_of(instruction.operands[1]));
  Wide loaded;
  for (int copy = 0; copy < shape_.copies; ++copy) {
    const Index address = offset.parts.empty() ? builder_.index_of(offset.first) +
                                                     Index{copy * shape_.lanes * offset.stride, offset.stride}
                                               : Index::of(offset.parts[copy]);
    const Lanes lanes{shape_.lanes, shape_.lanes, mask_.empty() ? kNone : mask_[copy]};
    if (is_load) {
      loaded.parts.push_back(builder_.load(instruction.slot, instruction.dtype, address, lanes, lanes.mask, true));
    } else {
      builder_.store(instruction.slot, address, lanes, values[copy]);
    }
  }
  return loaded;
}

void PacketWriter::assign(Reg variable, const Wide& value) {
  const Wide target = value_of(variable);
  if (target.is_uniform()) return builder_.write(target.first, value.first);
  // A lane that was not active where the variable was declared never reads it.
  const bool keeps_others = !mask_.empty() && mask_ != declared_under_[variable];
  const Parts parts = parts_of(value);
  for (int copy = 0; copy < shape_.copies; ++copy) {
    const Reg part = target.parts[copy];
    builder_.write(part, keeps_others ? builder_.select(mask_[copy], parts[copy], builder_.read(part)) : parts[copy]);
  }
}

// It reports the first lane that fails.
void PacketWriter::require(const Instruction& instruction) {
  const Wide holds = value_of(instruction.operands[0]), detail = value_of(instruction.operands[1]);
  builder_.branch(combine(Op::Max, apply(Op::Not, {holds}, DType::Bool), DType::Bool), [&] {
    const Wide lane{builder_.constant(0), 1};
    const Parts outer = std::exchange(mask_, narrowed(apply(Op::Not, {holds}, DType::Bool)));
    mask_ = parts_of(apply(Op::Eq, {lane, {combine(Op::Min, lane, DType::Int64)}}, DType::Bool));
    const Reg reported = combine(Op::Max, detail, DType::Int64);
    mask_ = outer;
    builder_.ordered({.code = Code::Require,
                      .operands = {builder_.constant(0, DType::Bool), reported},
                      .number = instruction.number});
  });
}

Loop PacketWriter::inner(const Instruction& loop) const {
  return {.most_steps = loop.loop->most_steps, .usual_steps = loop.loop->usual_steps, .carries = loop.loop->carries};
}

void PacketWriter::write_for(Reg reg, const Instruction& loop) {
  const Wide begin = value_of(loop.operands[0]), end = value_of(loop.operands[1]);
  if (!varying_.contains(reg)) {
    return builder_.loop(begin.first, end.first, inner(loop),
                         [&](Reg counter) { values_[reg] = {counter}, write(loop.body); });
  }
  // Each lane takes its steps at the ticks [delay, stop) of one clock.
  const Wide delay{builder_.constant(0), loop.loop->skew};
  const Wide count = apply(Op::Sub, {apply(Op::Max, {end, begin}, DType::Int64), begin}, DType::Int64);
  const Wide stop = apply(Op::Add, {delay, count}, DType::Int64);
  const Reg all_started = builder_.constant(loop.loop->skew * (shape_.lanes * shape_.copies - 1));
  const Reg first_stop = combine(Op::Min, stop, DType::Int64);
  const bool is_innermost = std::ranges::none_of(loop.body, [&](Reg other) { return bool(from_.at(other).loop); });
  builder_.loop(builder_.constant(0), combine(Op::Max, stop, DType::Int64), inner(loop), [&](Reg tick) {
    values_[reg] = apply(Op::Sub, {apply(Op::Add, {begin, {tick}}, DType::Int64), delay}, DType::Int64);
    const auto write_some = [&] {
      const Wide has_started = apply(Op::Le, {delay, {tick}}, DType::Bool), goes_on = less({tick}, stop);
      write_masked(loop.body,
                   narrowed(loop.loop->skew ? apply(Op::And, {has_started, goes_on}, DType::Bool) : goes_on));
    };
    if (!mask_.empty() || !is_innermost) return write_some();
    const Reg are_all_active = builder_.apply(Op::And, builder_.apply(Op::Le, {all_started, tick}, DType::Bool),
                                              builder_.less(tick, first_stop));
    builder_.branch(are_all_active, [&] { write(loop.body); }, write_some);
  });
}

void PacketWriter::write_while(Reg reg, const Instruction& loop) {
  const Parts outer = mask_;
  Parts running;
  if (varying_.contains(reg)) {
    for (const Reg part : narrowed({builder_.constant(1, DType::Bool)})) running.push_back(builder_.variable(part));
  }
  builder_.open({Code::While});
  if (!running.empty()) mask_.clear();
  for (const Reg variable : running) mask_.push_back(builder_.read(variable));
  running_.push_back(running);
  write(loop.body);
  running_.pop_back();
  builder_.close(std::make_shared<Loop>(inner(loop)));
  mask_ = outer;
}

void PacketWriter::write_if(const Instruction& branch) {
  const Wide flag = value_of(branch.operands[0]);
  if (flag.is_uniform())
    return builder_.branch(flag.first, [&] { write(branch.body); }, [&] { write(branch.otherwise); });
  write_masked(branch.body, narrowed(flag));
  write_masked(branch.otherwise, narrowed(apply(Op::Not, {flag}, DType::Bool)));
}

}  // namespace tx::loop
