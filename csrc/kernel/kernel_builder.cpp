#include "kernel/kernel_builder.h"

#include <algorithm>

#include "ir/structure.h"

namespace tx::kernel {

Reg KernelBuilder::define(Instruction instruction, int level) {
  kernel_.instructions.push_back(std::move(instruction));
  levels_.push_back(level);
  return size() - 1;
}

Reg KernelBuilder::pure(Instruction instruction) {
  std::string key;
  for (const int64_t field : Ints{static_cast<int>(instruction.code), static_cast<int>(instruction.dtype),
                                  instruction.lanes, static_cast<int>(instruction.op), instruction.number,
                                  instruction.slot, instruction.stride, instruction.active}) {
    append_number(key, field);
  }
  int level = 0;
  for (const Reg operand : instruction.operands) {
    append_number(key, operand);
    level = std::max(level, levels_[operand]);
  }
  const auto [entry, is_new] = open_[level].known.emplace(std::move(key), size());
  if (is_new) open_[level].body.push_back(define(std::move(instruction), level));
  return entry->second;
}

Reg KernelBuilder::ordered(Instruction instruction) {
  const Reg reg = define(std::move(instruction), static_cast<int>(open_.size()) - 1);
  open_.back().body.push_back(reg);
  return reg;
}

Reg KernelBuilder::constant(Bits bits, DType dtype) {
  return pure({.code = Code::Constant, .dtype = dtype, .number = bits});
}

Reg KernelBuilder::splat(Reg scalar, int lanes) {
  return at(scalar).lanes >= lanes ? scalar : pure({Code::Splat, at(scalar).dtype, lanes, {scalar}});
}

Reg KernelBuilder::apply(Op op, std::vector<Reg> operands, DType result) {
  int lanes = 1;
  for (const Reg operand : operands) lanes = std::max(lanes, at(operand).lanes);
  for (Reg& operand : operands) operand = splat(operand, lanes);
  return pure({Code::Apply, result, lanes, std::move(operands), op});
}

Reg KernelBuilder::across(Op combiner, Reg vector) {
  return at(vector).lanes == 1 ? vector : pure({Code::Across, at(vector).dtype, 1, {vector}, combiner});
}

Reg KernelBuilder::value_of(const Index& index, int lanes) {
  std::vector<Reg> parts;
  if (index.constant != 0 || (index.terms.empty() && index.per_lane == 0)) parts.push_back(constant(index.constant));
  const auto add_scaled = [&](Reg reg, int64_t factor) {
    parts.push_back(factor == 1 ? reg : apply(Op::Mul, reg, constant(factor)));
  };
  for (const auto& [reg, factor] : index.terms) add_scaled(reg, factor);
  // Outer terms go first, so that their partial sums leave the inner loops.
  std::ranges::stable_sort(parts, {}, [&](Reg reg) { return levels_[reg]; });
  if (index.per_lane != 0) add_scaled(pure({Code::Lanes, DType::Int64, lanes}), index.per_lane);
  Reg sum = parts[0];
  for (size_t k = 1; k < parts.size(); ++k) sum = apply(Op::Add, sum, parts[k]);
  return sum;
}

std::optional<Range> KernelBuilder::range_of(const Index& index, int active_lanes) const {
  Range range{index.constant, index.constant};
  const auto add = [&](Range part, int64_t factor) {
    range.lowest += std::min(part.lowest * factor, part.highest * factor);
    range.highest += std::max(part.lowest * factor, part.highest * factor);
  };
  add({0, active_lanes - 1}, index.per_lane);
  for (const auto& [reg, factor] : index.terms) {
    const auto known = ranges_.find(reg);
    if (known == ranges_.end()) return std::nullopt;
    add(known->second, factor);
  }
  return range;
}

Index KernelBuilder::clamped(Reg index, int64_t highest) {
  if (highest == 0) return {};
  if (at(index).code == Code::Constant) return {std::clamp<int64_t>(at(index).number, 0, highest)};
  const Reg reg = apply(Op::Min, apply(Op::Max, index, constant(0)), constant(highest));
  ranges_[reg] = {0, highest};
  return Index::of(reg);
}

Instruction KernelBuilder::access(Code code, int slot, DType dtype, Index address, Lanes lanes) {
  kernel_.slots = std::max(kernel_.slots, slot + 1);
  Instruction instruction{
      .code = code, .dtype = dtype, .number = address.constant, .slot = slot, .stride = address.per_lane};
  address.constant = address.per_lane = 0;
  instruction.operands = {value_of(address, lanes.count)};
  if (instruction.stride != 0 || at(instruction.operands[0]).lanes > 1) {
    instruction.lanes = lanes.count;
    instruction.active = lanes.active;
  }
  return instruction;
}

Reg KernelBuilder::load(int slot, DType dtype, const Index& address, Lanes lanes, Reg mask, bool fresh) {
  Instruction instruction = access(Code::Load, slot, dtype, address, lanes);
  if (mask != kNone && instruction.lanes > 1) instruction.operands.push_back(mask);
  return fresh ? ordered(std::move(instruction)) : pure(std::move(instruction));
}

void KernelBuilder::store(int slot, const Index& address, Lanes lanes, Reg value) {
  Instruction instruction = access(Code::Store, slot, at(value).dtype, address, lanes);
  instruction.operands.push_back(splat(value, instruction.lanes));
  if (lanes.mask != kNone && instruction.lanes > 1) instruction.operands.push_back(lanes.mask);
  ordered(std::move(instruction));
}

Reg KernelBuilder::variable(Reg first) { return ordered({Code::Variable, at(first).dtype, at(first).lanes, {first}}); }

Reg KernelBuilder::read(Reg variable) {
  return ordered({Code::Read, at(variable).dtype, at(variable).lanes, {variable}});
}

void KernelBuilder::write(Reg variable, Reg value) {
  const Reg wide = splat(value, at(variable).lanes);
  ordered({Code::Write, at(variable).dtype, at(variable).lanes, {variable, wide}});
}

void KernelBuilder::loop(Reg begin, Reg end, Range range, const std::function<void(Reg)>& body) {
  const Reg counter = define({Code::For, DType::Int64, 1, {begin, end}}, static_cast<int>(open_.size()));
  ranges_[counter] = range;
  open_.emplace_back();
  body(counter);
  kernel_.instructions[counter].body = std::move(open_.back().body);
  open_.pop_back();
  open_.back().body.push_back(counter);
}

Kernel KernelBuilder::finish() {
  kernel_.body = std::move(open_[0].body);
  return std::move(kernel_);
}

}  // namespace tx::kernel
