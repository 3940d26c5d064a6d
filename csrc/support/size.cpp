#include "support/size.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "support/prover.h"

namespace tx {

using symbolic::Atom;
using symbolic::AtomKind;
using symbolic::AtomPtr;
using symbolic::Expr;
using symbolic::Term;

namespace {

constexpr int64_t kUsualSize = 512, kLargestEstimate = int64_t{1} << 36;

int64_t value_at(const Expr& expr, const std::function<int64_t(int64_t)>& value_of_symbol) {
  const auto value_of = [&](const Atom& atom) {
    if (atom.kind == AtomKind::Size) return value_of_symbol(atom.number);
    int64_t result = value_at(atom.operands[0], value_of_symbol);
    if (atom.kind == AtomKind::Quotient) return symbolic::floor_div(result, atom.number);
    for (size_t k = 1; k < atom.operands.size(); ++k) {
      const int64_t option = value_at(atom.operands[k], value_of_symbol);
      result = atom.kind == AtomKind::Max ? std::max(result, option) : std::min(result, option);
    }
    return result;
  };
  int64_t sum = expr.constant;
  for (const Term& term : expr.terms) {
    int64_t product = term.coefficient;
    for (const AtomPtr& factor : term.factors) product = symbolic::checked_product(product, value_of(*factor));
    sum = symbolic::checked_sum(sum, product);
  }
  return sum;
}

bool has_no_minus(const Expr& expr) {
  const auto is_plain = [](const AtomPtr& atom) { return std::ranges::all_of(atom->operands, has_no_minus); };
  return expr.constant >= 0 && std::ranges::all_of(expr.terms, [&](const Term& term) {
           return term.coefficient > 0 && std::ranges::all_of(term.factors, is_plain);
         });
}

}  // namespace

struct Size::Formula {
  Expr expr;
  std::string text;
  int64_t symbol_count = 0;
  mutable std::atomic<int> sign_proof = -1;  // until one has been looked for
};

Size::Size(const Expr& expr) : number_(expr.is_constant() ? expr.constant : 0) {
  if (expr.is_constant()) return;
  // Not destroyed at exit, when a daemon thread may still be compiling.
  static auto& formulas = *new std::map<Expr, Formula>;
  static std::mutex lock;
  const std::lock_guard guard(lock);
  const auto [entry, is_new] = formulas.try_emplace(expr);
  Formula& formula = entry->second;
  formula_ = &formula;
  if (!is_new) return;
  formula.expr = expr;
  formula.text = text_of(expr, true);
  for_each_atom(expr, [&](const AtomPtr& atom) {
    if (atom->kind == AtomKind::Size) formula.symbol_count = std::max(formula.symbol_count, atom->number + 1);
  });
}

Size Size::symbol(int64_t number) { return Size(symbolic::size_named(str("s", number), number)); }

Expr Size::expr() const { return formula_ ? formula_->expr : Expr(number_); }
std::string Size::text() const { return formula_ ? formula_->text : std::to_string(number_); }
int64_t Size::symbol_count() const { return formula_ ? formula_->symbol_count : 0; }
int64_t Size::refuse() const { throw NeedsFixedSize(str("it needs the value of the size ", *this)); }

int64_t Size::usual_of_formula() const {
  try {
    return std::clamp(std::abs(value_at(formula_->expr, [](int64_t) { return kUsualSize; })), kUsualSize,
                      kLargestEstimate);
  } catch (const symbolic::Overflow&) {
    return kLargestEstimate;
  }
}

int64_t Size::at(const Ints& values) const {
  return formula_ ? value_at(formula_->expr, [&](int64_t symbol) { return values.at(symbol); }) : number_;
}

Size Size::with(const Sizes& replacements) const {
  const std::function<Expr(const AtomPtr&)> replace = [&](const AtomPtr& atom) {
    if (atom->kind == AtomKind::Size) return replacements.at(atom->number).expr();
    symbolic::Exprs operands;
    for (const Expr& operand : atom->operands) operands.push_back(map_atoms(operand, replace));
    return with_operands(atom, std::move(operands));
  };
  return formula_ ? Size(map_atoms(formula_->expr, replace)) : *this;
}

bool Size::proves_not_negative() const {
  if (formula_->sign_proof < 0)
    formula_->sign_proof = has_no_minus(formula_->expr) || symbolic::proves_not_negative(formula_->expr, {});
  return formula_->sign_proof;
}

bool Size::proves_less(const Size& left, const Size& right) {
  if (surely_less(left, right)) return true;
  if (surely_at_most(right, left)) return false;
  throw NeedsFixedSize(str("it needs to know whether ", left, " is less than ", right));
}

Size Size::quotient(const Size& dividend, const Size& divisor) {
  if (!dividend.formula_ && !divisor.formula_) return dividend.number_ / divisor.number_;
  if (const std::optional<Size> exact = exact_quotient(dividend, divisor)) return *exact;
  return Size(symbolic::quotient(dividend.expr(), divisor));
}

Size larger(const Size& left, const Size& right) {
  if (!left.is_symbolic() && !right.is_symbolic()) return std::max(left, right);
  return surely_at_most(left, right)   ? right
         : surely_at_most(right, left) ? left
                                       : Size(symbolic::max_of({left.expr(), right.expr()}));
}

Size smaller(const Size& left, const Size& right) {
  if (!left.is_symbolic() && !right.is_symbolic()) return std::min(left, right);
  return surely_at_most(left, right)   ? left
         : surely_at_most(right, left) ? right
                                       : Size(symbolic::min_of({left.expr(), right.expr()}));
}

std::optional<Size> exact_quotient(const Size& dividend, const Size& divisor) {
  const std::optional<Expr> whole = symbolic::exact_quotient(dividend.expr(), divisor.expr());
  return whole ? std::optional(Size(*whole)) : std::nullopt;
}

bool Sizes::is_symbolic() const { return std::ranges::any_of(*this, &Size::is_symbolic); }

std::optional<Solution> solve(const Size& left, const Size& right) {
  const Size gap = left - right;
  Sizes symbols;
  for (int64_t k = 0; k < gap.symbol_count(); ++k) symbols.push_back(Size::symbol(k));
  for (int64_t k = gap.symbol_count() - 1; k >= 0; --k) {
    const auto at = [&](const Size& value) {
      Sizes replacements = symbols;
      replacements[k] = value;
      return gap.with(replacements);
    };
    const Size rest = at(0), factor = at(1) - rest;
    if (factor * symbols[k] + rest != gap) continue;
    // A factor of both sides is a size of a tensor, and so is not 0.
    if (const std::optional<Size> value = rest == 0 ? std::nullopt : exact_quotient(-rest, factor))
      return Solution{k, *value};
  }
  return std::nullopt;
}

}  // namespace tx
