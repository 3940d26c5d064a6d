#include "nest/statement.h"

#include <algorithm>

namespace tx::nest {

FormulaPtr formula_of(const Statement& statement) {
  if (const auto* store = std::get_if<Store>(&statement)) return store->value;
  const auto* loop = std::get_if<For>(&statement);
  return loop && loop->reduction ? loop->reduction->term : nullptr;
}

Exprs exprs_of(const Statement& statement) {
  Exprs exprs;
  const auto add = [&](const Exprs& more) { exprs.insert(exprs.end(), more.begin(), more.end()); };
  if (const auto* loop = std::get_if<For>(&statement)) add({loop->loop.begin, loop->loop.end});
  if (const auto* allocate = std::get_if<Allocate>(&statement)) add(allocate->extents);
  if (const auto* window = std::get_if<Window>(&statement)) add(window->origin), add(window->extents);
  if (const auto* store = std::get_if<Store>(&statement)) add(store->indices);
  if (const auto* check = std::get_if<Check>(&statement)) add({check->index});
  if (const FormulaPtr formula = formula_of(statement)) {
    for_each_part(formula, [&](const FormulaPtr& part) { add(part->indices); });
  }
  return exprs;
}

void for_each_statement(const Statement& statement, const StatementVisitor& visit, Loops loops) {
  const auto* loop = std::get_if<For>(&statement);
  if (loop) loops.push_back(loop->loop);
  visit(statement, loops);
  if (!loop) return;
  for (const Statement& inner : loop->body) for_each_statement(inner, visit, loops);
}

void for_each_load(const Statement& statement, const std::function<void(const Formula&, const Loops&)>& visit) {
  for_each_statement(statement, [&](const Statement& inner, const Loops& loops) {
    const FormulaPtr formula = formula_of(inner);
    if (!formula) return;
    for_each_part(formula, [&](const FormulaPtr& part) {
      if (part->kind == FormulaKind::Load) visit(*part, loops);
    });
  });
}

bool has_parallel_loop(const Statement& statement) {
  const auto* loop = std::get_if<For>(&statement);
  return loop && (loop->is_parallel || std::ranges::any_of(loop->body, has_parallel_loop));
}

}  // namespace tx::nest
