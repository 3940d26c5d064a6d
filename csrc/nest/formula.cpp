#include "nest/formula.h"

#include <algorithm>
#include <atomic>

namespace tx::nest {
namespace {

constexpr int kMaxDepth = 1000;  // passes recurse over a formula

}  // namespace

TensorPtr new_tensor(std::string name, DType dtype, std::vector<std::optional<Expr>> shape) {
  static std::atomic<int64_t> count = 0;
  return std::make_shared<const Tensor>(++count, std::move(name), dtype, std::move(shape));
}

Expr element_of(TensorPtr tensor, Exprs indices) {
  return symbolic::element_of(tensor->id, tensor->name, std::move(indices), tensor);
}

FormulaPtr finish(Formula formula) {
  formula.free_variables.clear();
  formula.depth = 0;
  for (const FormulaPtr& operand : formula.operands) {
    formula.free_variables.insert(operand->free_variables.begin(), operand->free_variables.end());
    formula.depth = std::max(formula.depth, operand->depth + 1);
  }
  if (formula.depth > kMaxDepth) {
    throw RuleError(str("A formula is more than ", kMaxDepth, " operations deep\nUse sum, or several stages."));
  }
  formula.free_variables.erase(formula.loop.variable);
  const auto note = [&](const AtomPtr& atom) {
    if (atom->kind == AtomKind::Variable) formula.free_variables.emplace(atom);
  };
  for (const Expr& index : formula.indices) for_each_atom(index, note);
  for (const Expr& bound : {formula.loop.begin, formula.loop.end}) for_each_atom(bound, note);
  return std::make_shared<const Formula>(std::move(formula));
}

void for_each_part(const FormulaPtr& formula, const std::function<void(const FormulaPtr&)>& visit) {
  std::set<const Formula*> seen;
  const std::function<void(const FormulaPtr&)> walk = [&](const FormulaPtr& part) {
    if (!seen.insert(part.get()).second) return;
    for (const FormulaPtr& operand : part->operands) walk(operand);
    visit(part);
  };
  walk(formula);
}

}  // namespace tx::nest
