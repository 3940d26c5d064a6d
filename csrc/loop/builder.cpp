#include "loop/builder.h"

#include <algorithm>
#include <utility>

#include "ir/structure.h"

namespace tx::loop {
namespace {

std::string key_of(const Instruction& instruction) {
  std::string key;
  for (const int64_t field :
       std::initializer_list<int64_t>{static_cast<int>(instruction.code), static_cast<int>(instruction.dtype),
                                      instruction.lanes, static_cast<int>(instruction.op), instruction.number,
                                      instruction.slot, instruction.stride, instruction.active}) {
    append_number(key, field);
  }
  if (instruction.code == Code::Size) append_size(key, instruction.size);
  for (const Reg operand : instruction.operands) append_number(key, operand);
  return key;
}

std::optional<int64_t> fold_integers(Op op, int64_t left, int64_t right) {
  int64_t result;
  switch (op) {
    case Op::Add: return __builtin_add_overflow(left, right, &result) ? std::nullopt : std::optional(result);
    case Op::Sub: return __builtin_sub_overflow(left, right, &result) ? std::nullopt : std::optional(result);
    case Op::Mul: return __builtin_mul_overflow(left, right, &result) ? std::nullopt : std::optional(result);
    case Op::Div: return right > 0 ? std::optional(left / right) : std::nullopt;
    case Op::Rem: return right > 0 ? std::optional(left % right) : std::nullopt;
    case Op::Min: return std::min(left, right);
    case Op::Max: return std::max(left, right);
    case Op::Lt: return left < right;
    case Op::Le: return left <= right;
    default: return std::nullopt;
  }
}

}  // namespace

Reg FunctionBuilder::define(Instruction instruction, int level) {
  function_.instructions.push_back(std::move(instruction));
  levels_.push_back(level);
  return size() - 1;
}

// It leaves a branch only to leave a loop, and only if it is cheap.
int FunctionBuilder::level_for(const Instruction& instruction, int needed) const {
  if (instruction.operands.empty()) return 0;
  const bool is_cheap =
      instruction.code != Code::Load && (instruction.code != Code::Apply || kind_of(instruction.op) == OpKind::Cheap);
  int chosen = level();
  for (int inner = level(); inner > needed && (is_cheap || !is_branch(inner)); --inner) {
    if (!is_branch(inner)) chosen = inner - 1;
  }
  return chosen;
}

Reg FunctionBuilder::pure(Instruction instruction) {
  std::string key = key_of(instruction);
  int needed = 0;
  for (const Reg operand : instruction.operands) needed = std::max(needed, levels_[operand]);
  for (int outer = needed; outer <= level(); ++outer) {
    if (const auto found = open_[outer].known.find(key); found != open_[outer].known.end()) return found->second;
  }
  const int chosen = level_for(instruction, needed);
  open_[chosen].body.push_back(define(std::move(instruction), chosen));
  return open_[chosen].known[std::move(key)] = size() - 1;
}

Reg FunctionBuilder::ordered(Instruction instruction, std::optional<int> level) {
  for (const Slot slot : slots_written_by(instruction)) {
    for (OpenBlock& block : open_) block.loaded.erase(slot);
  }
  const int chosen = level.value_or(this->level());
  open_[chosen].body.push_back(define(std::move(instruction), chosen));
  return size() - 1;
}

std::optional<Bits> FunctionBuilder::known(Reg reg) const {
  return at(reg).code == Code::Constant ? std::optional(at(reg).number) : std::nullopt;
}

Reg FunctionBuilder::fold(Op op, const std::vector<Reg>& operands, DType result) {
  const std::optional<Bits> left = known(operands[0]), right = known(operands.back());
  if (op == Op::Select && left && at(operands[1]).lanes == at(operands[2]).lanes) return operands[*left ? 1 : 2];
  if (op == Op::Neg && result == DType::Int64 && left > INT64_MIN) return constant(-*left);
  if (operands.size() != 2 || at(operands[0]).dtype != DType::Int64) return kNone;
  if (const auto number = left && right ? fold_integers(op, *left, *right) : std::nullopt)
    return constant(*number, result);
  if (((op == Op::Add || op == Op::Sub) && right == 0) || ((op == Op::Mul || op == Op::Div) && right == 1))
    return operands[0];
  return (op == Op::Add && left == 0) || (op == Op::Mul && left == 1) ? operands[1] : kNone;
}

Reg FunctionBuilder::constant(Bits bits, DType dtype) {
  return pure({.code = Code::Constant, .dtype = dtype, .number = bits});
}

// The constant term stays apart, so that neighbouring addresses are seen to be neighbours.
Reg FunctionBuilder::integer(const Size& size) {
  if (!size.is_symbolic()) return constant(size);
  const int64_t offset = size.expr().constant;
  return apply(Op::Add, pure({.code = Code::Size, .size = size - offset}), constant(offset));
}

Reg FunctionBuilder::splat(Reg scalar, int lanes) {
  return at(scalar).lanes >= lanes ? scalar : pure({Code::Splat, at(scalar).dtype, lanes, {scalar}});
}

Reg FunctionBuilder::apply(Op op, std::vector<Reg> operands, DType result) {
  if (const Reg folded = fold(op, operands, result); folded != kNone) return folded;
  int lanes = 1;
  for (const Reg operand : operands) lanes = std::max(lanes, at(operand).lanes);
  for (Reg& operand : operands) operand = splat(operand, lanes);
  return pure({Code::Apply, result, lanes, std::move(operands), op});
}

Reg FunctionBuilder::across(Op combiner, Reg vector) {
  return at(vector).lanes == 1 ? vector : pure({Code::Across, at(vector).dtype, 1, {vector}, combiner});
}

Reg FunctionBuilder::value_of(const Index& index, int lanes) {
  std::vector<Reg> parts;
  if (index.constant != 0 || (index.terms.empty() && index.per_lane == 0)) parts.push_back(integer(index.constant));
  const auto add_scaled = [&](Reg reg, const Size& factor) {
    parts.push_back(factor == 1 ? reg : apply(Op::Mul, reg, integer(factor)));
  };
  for (const auto& [reg, factor] : index.terms) add_scaled(reg, factor);
  // Outer terms go first, so that their partial sums leave the inner loops.
  std::ranges::stable_sort(parts, {}, [&](Reg reg) { return levels_[reg]; });
  if (index.per_lane != 0) add_scaled(pure({Code::Lanes, DType::Int64, lanes}), index.per_lane);
  Reg sum = parts[0];
  for (size_t k = 1; k < parts.size(); ++k) sum = apply(Op::Add, sum, parts[k]);
  return sum;
}

std::optional<SizeRange> FunctionBuilder::range_of(const Index& index, int active_lanes) const {
  SizeRange range{index.constant, index.constant};
  const auto add = [&](const SizeRange& part, const Size& factor) {
    const bool rises = factor.is_surely_not_negative();
    range.lowest += (rises ? part.lowest : part.highest) * factor;
    range.highest += (rises ? part.highest : part.lowest) * factor;
    return rises || (-factor).is_surely_not_negative();
  };
  if (!add({0, active_lanes - 1}, index.per_lane)) return std::nullopt;
  for (const auto& [reg, factor] : index.terms) {
    const auto known = ranges_.find(reg);
    if (known == ranges_.end() || !add(known->second, factor)) return std::nullopt;
  }
  return range;
}

Index FunctionBuilder::clamped(Reg index, const Size& highest, bool is_known) {
  if (highest == 0) return {};
  if (const auto number = known(index))
    return {*number <= 0 || (is_known && highest.is_symbolic()) ? Size(std::max<int64_t>(*number, 0))
                                                                : smaller(*number, highest)};
  const Reg reg = is_known ? index : apply(Op::Min, apply(Op::Max, index, constant(0)), integer(highest));
  ranges_[reg] = {0, highest};
  return Index::of(reg);
}

Instruction FunctionBuilder::access(Code code, Slot slot, DType dtype, Index address, Lanes lanes) {
  function_.slots = std::max(function_.slots, slot + 1);
  Instruction instruction{.code = code, .dtype = dtype, .number = address.constant.expr().constant, .slot = slot};
  address.constant -= instruction.number;
  if (!address.per_lane.is_symbolic()) instruction.stride = std::exchange(address.per_lane, 0);
  instruction.operands = {value_of(address, lanes.count)};
  if (instruction.stride != 0 || at(instruction.operands[0]).lanes > 1) {
    instruction.lanes = lanes.count;
    instruction.active = lanes.active;
  }
  return instruction;
}

Reg FunctionBuilder::load(Slot slot, DType dtype, const Index& address, Lanes lanes, Reg mask, bool fresh) {
  Instruction instruction = access(Code::Load, slot, dtype, address, lanes);
  if (mask != kNone && instruction.lanes > 1) instruction.operands.push_back(mask);
  if (!fresh) return pure(std::move(instruction));
  const std::string key = key_of(instruction);
  // A later step of a loop may write what was loaded before it.
  for (int outer = level(); outer == level() || (outer >= 0 && is_branch(outer + 1)); --outer) {
    const auto& loaded = open_[outer].loaded[slot];
    if (const auto found = loaded.find(key); found != loaded.end()) return found->second;
  }
  return open_.back().loaded[slot][key] = ordered(std::move(instruction));
}

void FunctionBuilder::store(Slot slot, const Index& address, Lanes lanes, Reg value) {
  Instruction instruction = access(Code::Store, slot, at(value).dtype, address, lanes);
  instruction.operands.push_back(splat(value, instruction.lanes));
  if (lanes.mask != kNone && instruction.lanes > 1) instruction.operands.push_back(lanes.mask);
  ordered(std::move(instruction));
}

Reg FunctionBuilder::variable(Reg first) {
  return ordered({Code::Variable, at(first).dtype, at(first).lanes, {first}});
}

Reg FunctionBuilder::read(Reg variable) {
  return ordered({Code::Read, at(variable).dtype, at(variable).lanes, {variable}});
}

void FunctionBuilder::write(Reg variable, Reg value) {
  const Reg wide = splat(value, at(variable).lanes);
  ordered({Code::Write, at(variable).dtype, at(variable).lanes, {variable, wide}});
}

Reg FunctionBuilder::open(Instruction control) {
  const Reg reg = define(std::move(control), level() + 1);
  open_.push_back({reg});
  return reg;
}

void FunctionBuilder::open_otherwise() {
  function_.instructions[open_.back().owner].body = std::move(open_.back().body);
  open_.back() = {open_.back().owner, true};
}

void FunctionBuilder::close(std::shared_ptr<const Loop> loop) {
  const Reg reg = open_.back().owner;
  Instruction& control = function_.instructions[reg];
  (open_.back().is_otherwise ? control.otherwise : control.body) = std::move(open_.back().body);
  if (loop) control.loop = std::move(loop);
  open_.pop_back();
  for (const Slot slot : slots_written_by(control)) {
    for (OpenBlock& block : open_) block.loaded.erase(slot);
  }
  open_.back().body.push_back(reg);
}

void FunctionBuilder::loop(Reg begin, Reg end, SizeRange range, const Body& body) {
  const Size count = range.highest - range.lowest + 1;
  const int64_t steps = std::max<int64_t>(count.usual(), 1);
  loop(begin, end, Loop{count.is_symbolic() ? 0 : steps, steps},
       [&](Reg counter) { ranges_[counter] = range, body(counter); });
}

void FunctionBuilder::loop(Reg begin, Reg end, Loop loop, const Body& body) {
  if (known(begin) && known(end) && *known(begin) >= *known(end)) return;
  body(open({Code::For, DType::Int64, 1, {begin, end}}));
  close(std::make_shared<Loop>(std::move(loop)));
}

void FunctionBuilder::branch(Reg flag, const std::function<void()>& on_true, const std::function<void()>& on_false) {
  if (const auto truth = known(flag)) return *truth ? on_true() : on_false();
  open({Code::If, DType::Bool, 1, {flag}});
  on_true();
  open_otherwise();
  on_false();
  close();
}

Function FunctionBuilder::finish() {
  function_.body = std::move(open_[0].body);
  return std::move(function_);
}

}  // namespace tx::loop
