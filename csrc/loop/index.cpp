#include "loop/index.h"

#include <algorithm>

namespace tx::loop {
namespace {

// Bounds the time, and keeps sums and products of constants from overflowing.
constexpr int kDeepestSum = 8;
constexpr int64_t kLargestNumber = int64_t{1} << 30;

bool is_small(const Index& index) {
  const auto fits = [](int64_t number) { return number > -kLargestNumber && number < kLargestNumber; };
  return fits(index.constant) && std::ranges::all_of(index.terms, [&](const auto& term) { return fits(term.second); });
}

Index take_apart(const Function& function, Reg reg, int depth) {
  const Instruction& instruction = function.at(reg);
  if (instruction.code == Code::Constant) return {instruction.number};
  const Op op = instruction.op;
  const bool is_ring =
      instruction.code == Code::Apply && (op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::Neg);
  if (!is_ring || instruction.lanes > 1 || depth == kDeepestSum) return Index::of(reg);
  const Index right = take_apart(function, instruction.operands.back(), depth + 1);
  const Index left = op == Op::Neg ? Index{} : take_apart(function, instruction.operands[0], depth + 1);
  if (!is_small(left) || !is_small(right)) return Index::of(reg);
  if (op != Op::Mul) return left + right * (op == Op::Add ? 1 : -1);
  return left.terms.empty() ? right * left.constant : right.terms.empty() ? left * right.constant : Index::of(reg);
}

}  // namespace

std::strong_ordering Index::operator<=>(const Index& other) const {
  const auto key = [](const Index& index) { return std::pair(index.constant.key(), index.per_lane.key()); };
  if (const auto order = key(*this) <=> key(other); order != 0) return order;
  return std::lexicographical_compare_three_way(
      terms.begin(), terms.end(), other.terms.begin(), other.terms.end(), [](const auto& left, const auto& right) {
        return std::pair(left.first, left.second.key()) <=> std::pair(right.first, right.second.key());
      });
}

Index index_of(const Function& function, Reg reg) { return take_apart(function, reg, 0); }

}  // namespace tx::loop
