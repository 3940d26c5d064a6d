#include "nest/vectorise.h"

#include <algorithm>

namespace tx::nest {
namespace {

bool is_contiguous_or_still(const Exprs& indices, const Expr& variable) {
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    const std::optional<int64_t> slope = slope_of(indices[dim], variable);
    if (slope != 0 && (slope != 1 || dim + 1 != indices.size())) return false;
  }
  return true;
}

}  // namespace

int lanes_for(const For& loop, const Target& target) {
  const Expr& variable = loop.loop.variable;
  const Expr steps = loop.loop.end - loop.loop.begin;
  bool is_possible = true, is_contiguous = true, has_inner_loop = false;
  int widest_bytes = 4;
  const auto inspect_formula = [&](const FormulaPtr& formula) {
    for_each_part(formula, [&](const FormulaPtr& part) {
      if (part->kind == FormulaKind::Load) is_contiguous &= is_contiguous_or_still(part->indices, variable);
      if (part->kind != FormulaKind::Index) widest_bytes = std::max(widest_bytes, size_of(part->dtype));
      // Each element that serves as an index is checked by itself.
      for (const Expr& index : part->indices) {
        is_possible &=
            !any_atom(index, [&](const AtomPtr& atom) { return tensor_of(*atom) && mentions(Expr(atom), variable); });
      }
    });
  };
  if (loop.reduction) inspect_formula(loop.reduction->term);
  for (const Statement& outer : loop.body) {
    for_each_statement(outer, [&](const Statement& statement, const Loops&) {
      const auto* inner = std::get_if<For>(&statement);
      const FormulaPtr formula = formula_of(statement);
      is_possible &=
          formula && !(inner && (mentions(inner->loop.begin, variable) || mentions(inner->loop.end, variable)));
      has_inner_loop |= inner != nullptr;
      if (formula) inspect_formula(formula);
    });
  }
  const int lanes = target.vector_bytes / widest_bytes;
  const bool is_too_short = steps.is_constant() && steps.constant < lanes;
  return is_possible && !is_too_short && (!has_inner_loop || (is_contiguous && !loop.reduction)) ? lanes : 1;
}

}  // namespace tx::nest
