#include "support/expr.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

namespace tx::symbolic {
namespace {

// These keep the recursion over an expression, and its cost, in bounds.
constexpr int64_t kMaxWeight = 4000;
constexpr size_t kMaxOpenedOptions = 32;

template <class Item>
int order(const Item& left, const Item& right) {
  return left < right ? -1 : right < left;
}

template <class Item, class Compare>
int order_lists(const std::vector<Item>& left, const std::vector<Item>& right, Compare compare_items) {
  if (left.size() != right.size()) return order(left.size(), right.size());
  for (size_t k = 0; k < left.size(); ++k) {
    if (const int result = compare_items(left[k], right[k])) return result;
  }
  return 0;
}

int compare_atoms(const AtomPtr& left, const AtomPtr& right) {
  if (left == right) return 0;
  if (left->kind != right->kind) return order(left->kind, right->kind);
  if (left->number != right->number) return order(left->number, right->number);
  if (left->kind == AtomKind::Size) return order(left->name, right->name);
  return order_lists(left->operands, right->operands, compare);
}

int compare_factors(const Term& left, const Term& right) {
  return order_lists(left.factors, right.factors, compare_atoms);
}

void limit_weight(int64_t weight) {
  if (weight > kMaxWeight) throw Overflow("An index expression is too large");
}

Expr make(Atom atom) {
  for (const Expr& operand : atom.operands) atom.weight += weight_of(operand);
  limit_weight(atom.weight);
  return Expr(std::make_shared<const Atom>(std::move(atom)));
}

Expr collect(int64_t constant, std::vector<Term> terms) {
  std::ranges::sort(terms, [](const Term& left, const Term& right) { return compare_factors(left, right) < 0; });
  Expr sum(constant);
  for (Term& term : terms) {
    if (!sum.terms.empty() && compare_factors(sum.terms.back(), term) == 0) {
      sum.terms.back().coefficient = checked_sum(sum.terms.back().coefficient, term.coefficient);
    } else {
      sum.terms.push_back(std::move(term));
    }
  }
  std::erase_if(sum.terms, [](const Term& term) { return term.coefficient == 0; });
  limit_weight(weight_of(sum));
  return sum;
}

// value = divisor * whole + rest
struct Division {
  Expr whole, rest;
};

Division take_multiples(const Expr& value, int64_t divisor) {
  Division parts{floor_div(value.constant, divisor), value.constant % divisor};
  if (parts.rest.constant < 0) parts.rest.constant += divisor;
  for (const Term& term : value.terms) {
    if (term.coefficient % divisor == 0) {
      parts.whole.terms.push_back({term.factors, term.coefficient / divisor});
    } else {
      parts.rest.terms.push_back(term);
    }
  }
  return parts;
}

std::optional<Term> divided_term(Term term, const Term& divisor) {
  if (term.coefficient % divisor.coefficient) return std::nullopt;
  term.coefficient /= divisor.coefficient;
  for (const AtomPtr& factor : divisor.factors) {
    const auto found = std::ranges::find(term.factors, Expr(factor), [](const AtomPtr& atom) { return Expr(atom); });
    if (found == term.factors.end()) return std::nullopt;
    term.factors.erase(found);
  }
  return term;
}

// The term of the highest degree. The order of terms agrees with multiplication, so long division ends.
Term leading_term(const Expr& expr) { return expr.is_constant() ? Term{{}, expr.constant} : expr.terms.back(); }

AtomKind opposite(AtomKind kind) { return kind == AtomKind::Max ? AtomKind::Min : AtomKind::Max; }

std::string atom_text(const Atom& atom, bool is_in_brackets, bool is_alone) {
  const auto inner = [](const Expr& operand) { return text_of(operand, true); };
  const Exprs& operands = atom.operands;
  switch (atom.kind) {
    case AtomKind::Size:
    case AtomKind::Variable: return atom.name;
    case AtomKind::Element: return str(atom.name, "[", join(operands, inner), "]");
    case AtomKind::Select:
      return str("(", inner(operands[1]), " if ", inner(operands[0]), " >= 0 else ", inner(operands[2]), ")");
    case AtomKind::Max:
      if (operands.size() == 2 && operands[0] == -operands[1]) return "abs(" + inner(operands[1]) + ")";
      return "max(" + join(operands, inner) + ")";
    case AtomKind::Min: return "min(" + join(operands, inner) + ")";
    default: break;
  }
  const bool is_sum = operands[0].terms.size() + (operands[0].constant != 0) > 1;
  const char* space = is_in_brackets ? "" : " ";
  const std::string text = str(is_sum ? "(" + inner(operands[0]) + ")" : inner(operands[0]), space,
                               atom.kind == AtomKind::Quotient ? "//" : "%", space, atom.number);
  return is_alone ? text : "(" + text + ")";
}

}  // namespace

// The lowest integer counts as an overflow too, so that every result can be negated.
int64_t checked_sum(int64_t left, int64_t right) {
  int64_t sum;
  if (__builtin_add_overflow(left, right, &sum) || sum == INT64_MIN)
    throw Overflow("An index or a size overflows int64");
  return sum;
}

int64_t checked_product(int64_t left, int64_t right) {
  int64_t product;
  if (__builtin_mul_overflow(left, right, &product)) product = INT64_MIN;
  return checked_sum(product, 0);
}

int64_t floor_div(int64_t value, int64_t divisor) { return value / divisor - (value % divisor < 0); }

int compare(const Expr& left, const Expr& right) {
  const int result = order_lists(left.terms, right.terms, [](const Term& one, const Term& other) {
    const int by_factors = compare_factors(one, other);
    return by_factors ? by_factors : order(one.coefficient, other.coefficient);
  });
  return result ? result : order(left.constant, right.constant);
}

Expr size_named(std::string name, int64_t number) { return make({AtomKind::Size, number, std::move(name)}); }

Expr new_variable(std::string name) {
  static std::atomic<int64_t> count = 0;
  return make({AtomKind::Variable, ++count, std::move(name)});
}

Expr element_of(int64_t id, std::string name, Exprs indices, std::shared_ptr<const void> tensor) {
  return make({AtomKind::Element, id, std::move(name), std::move(indices), std::move(tensor)});
}

Expr operator+(const Expr& left, const Expr& right) {
  std::vector<Term> terms = left.terms;
  terms.insert(terms.end(), right.terms.begin(), right.terms.end());
  return collect(checked_sum(left.constant, right.constant), std::move(terms));
}

Expr operator*(const Expr& left, const Expr& right) {
  limit_weight(std::ssize(left.terms) * std::ssize(right.terms));
  std::vector<Term> terms;
  for (const Term& term : left.terms)
    terms.push_back({term.factors, checked_product(term.coefficient, right.constant)});
  for (const Term& term : right.terms) {
    if (left.constant != 0) terms.push_back({term.factors, checked_product(term.coefficient, left.constant)});
    for (const Term& other : left.terms) {
      Term& both = terms.emplace_back(Term{{}, checked_product(term.coefficient, other.coefficient)});
      std::ranges::merge(term.factors, other.factors, std::back_inserter(both.factors),
                         [](const AtomPtr& one, const AtomPtr& two) { return compare_atoms(one, two) < 0; });
    }
  }
  return collect(checked_product(left.constant, right.constant), std::move(terms));
}

Expr product_of(const Exprs& factors) {
  return std::accumulate(factors.begin(), factors.end(), Expr(1), std::multiplies<>());
}

Expr quotient(const Expr& value, int64_t divisor) {
  auto [whole, rest] = take_multiples(value, divisor);
  if (rest.is_constant()) return whole;
  int64_t common = divisor;
  for (const Term& term : rest.terms) common = std::gcd(common, term.coefficient);
  rest = take_multiples(rest, common).whole;
  divisor /= common;
  if (const Term& first = rest.terms[0];
      rest.terms.size() == 1 && first.coefficient == 1 && first.factors.size() == 1) {
    if (const Atom& inner = *first.factors[0]; inner.kind == AtomKind::Quotient) {
      return whole +
             quotient(inner.operands[0] + Expr(rest.constant) * inner.number, checked_product(divisor, inner.number));
    }
  }
  return whole + make({AtomKind::Quotient, divisor, "", {rest}});
}

std::optional<Expr> exact_quotient(const Expr& dividend, const Expr& divisor) {
  if (divisor == Expr(0)) return std::nullopt;
  Expr rest = dividend, whole;
  while (rest != Expr(0)) {
    const std::optional<Term> next = divided_term(leading_term(rest), leading_term(divisor));
    if (!next) return std::nullopt;
    const Expr part = next->factors.empty() ? Expr(next->coefficient) : Expr(*next);
    whole = whole + part, rest = rest - part * divisor;
  }
  return whole;
}

Expr remainder(const Expr& value, int64_t divisor) {
  const Expr rest = take_multiples(value, divisor).rest;
  return rest.is_constant() ? rest : make({AtomKind::Remainder, divisor, "", {rest}});
}

Expr extreme(AtomKind kind, const Exprs& options) {
  // Of options that differ by a constant, only one counts.
  std::map<Expr, int64_t> constants;
  Exprs waiting = options;
  for (size_t next = 0; next < waiting.size(); ++next) {
    Expr option = waiting[next];
    const Exprs inner = options_of(option, kind);
    if (!inner.empty() && waiting.size() + inner.size() <= options.size() + kMaxOpenedOptions) {
      waiting.insert(waiting.end(), inner.begin(), inner.end());
      continue;
    }
    const int64_t constant = std::exchange(option.constant, 0);
    int64_t& best = constants.emplace(std::move(option), constant).first->second;
    best = kind == AtomKind::Max ? std::max(best, constant) : std::min(best, constant);
  }
  Exprs kept;
  for (const auto& [option, constant] : constants) kept.push_back(option + constant);
  TX_ASSERT(!kept.empty(), "the extreme of nothing");
  if (kept.size() == 1) return kept[0];
  // max(i, 2 - i) reads better as abs(i - 1) + 1.
  if (const Expr sum = kept[0] + kept[1]; kept.size() == 2 && sum.is_constant() && sum.constant % 2 == 0) {
    const int64_t middle = sum.constant / 2;
    return make({AtomKind::Max, 0, "", {kept[0] - middle, kept[1] - middle}}) * (kind == AtomKind::Max ? 1 : -1) +
           middle;
  }
  return make({kind, 0, "", std::move(kept)});
}

Expr select(const Expr& test, const Expr& if_not_negative, const Expr& otherwise) {
  if (test.is_constant() || if_not_negative == otherwise) return test.constant >= 0 ? if_not_negative : otherwise;
  return make({AtomKind::Select, 0, "", {test, if_not_negative, otherwise}});
}

Expr with_operands(const AtomPtr& atom, Exprs operands) {
  if (operands == atom->operands) return Expr(atom);
  switch (atom->kind) {
    case AtomKind::Element: return element_of(atom->number, atom->name, std::move(operands), atom->tensor);
    case AtomKind::Quotient: return quotient(operands[0], atom->number);
    case AtomKind::Remainder: return remainder(operands[0], atom->number);
    case AtomKind::Select: return select(operands[0], operands[1], operands[2]);
    default: return extreme(atom->kind, operands);
  }
}

int64_t weight_of(const Expr& expr) {
  int64_t weight = 0;
  for (const Term& term : expr.terms) {
    for (const AtomPtr& factor : term.factors) weight += factor->weight;
  }
  return weight;
}

bool any_atom(const Expr& expr, const AtomTest& test) {
  for (const Term& term : expr.terms) {
    for (const AtomPtr& factor : term.factors) {
      if (test(factor)) return true;
      for (const Expr& operand : factor->operands) {
        if (any_atom(operand, test)) return true;
      }
    }
  }
  return false;
}

void for_each_atom(const Expr& expr, const std::function<void(const AtomPtr&)>& visit) {
  any_atom(expr, [&](const AtomPtr& atom) { return visit(atom), false; });
}

bool has(const Expr& expr, AtomKind kind) {
  return any_atom(expr, [&](const AtomPtr& atom) { return atom->kind == kind; });
}

bool mentions(const Expr& expr, const Expr& variable) {
  return any_atom(expr, [&](const AtomPtr& atom) { return compare_atoms(atom, variable.terms[0].factors[0]) == 0; });
}

Expr map_atoms(const Expr& expr, const std::function<Expr(const AtomPtr&)>& replace) {
  Expr sum = expr.constant;
  for (const Term& term : expr.terms) {
    Expr product = term.coefficient;
    for (const AtomPtr& factor : term.factors) product = product * replace(factor);
    sum = sum + product;
  }
  return sum;
}

Expr substitute(const Expr& expr, const Bindings& bindings) {
  return map_atoms(expr, [&](const AtomPtr& atom) {
    if (atom->operands.empty()) {
      const auto bound = bindings.find(Expr(atom));
      return bound == bindings.end() ? Expr(atom) : bound->second;
    }
    Exprs operands;
    for (const Expr& operand : atom->operands) operands.push_back(substitute(operand, bindings));
    return with_operands(atom, std::move(operands));
  });
}

int64_t evaluate(const Expr& expr, const Bindings& bindings) {
  const Expr value = substitute(expr, bindings);
  TX_ASSERT(value.is_constant(), text_of(value), " has no value");
  return value.constant;
}

std::optional<int64_t> slope_of(const Expr& expr, const Expr& variable) {
  int64_t slope = 0;
  for (const Term& term : expr.terms) {
    if (compare_factors(term, variable.terms[0]) == 0) {
      slope = term.coefficient;
    } else if (mentions(Expr(term), variable)) {
      return std::nullopt;
    }
  }
  return slope;
}

Exprs options_of(const Expr& expr, AtomKind kind, const AtomTest& test) {
  for (const Term& term : expr.terms) {
    const AtomPtr& atom = term.factors[0];
    if (term.factors.size() > 1 || atom->kind != (term.coefficient > 0 ? kind : opposite(kind))) continue;
    if (test && !test(atom)) continue;
    const Expr rest = expr - Expr(term);
    Exprs options;
    for (const Expr& operand : atom->operands) options.push_back(rest + operand * term.coefficient);
    return options;
  }
  return {};
}

std::string text_of(const Expr& expr, bool is_in_brackets) {
  const std::string space = is_in_brackets ? "" : " ";
  std::string text;
  const auto append = [&](bool is_negative, const std::string& part) {
    text += (text.empty() ? (is_negative ? "-" : "") : space + (is_negative ? "-" : "+") + space) + part;
  };
  const auto append_terms = [&](bool are_negative) {
    for (const Term& term : expr.terms) {
      if ((term.coefficient < 0) != are_negative) continue;
      std::string part = std::abs(term.coefficient) == 1 ? "" : str(std::abs(term.coefficient));
      const bool is_alone = part.empty() && term.factors.size() == 1 && !(are_negative && text.empty());
      for (const AtomPtr& factor : term.factors) {
        part += (part.empty() ? "" : space + "*" + space) + atom_text(*factor, is_in_brackets, is_alone);
      }
      append(are_negative, part);
    }
  };
  append_terms(false);
  const bool constant_leads = text.empty() && (expr.constant > 0 || expr.is_constant());
  if (constant_leads) text = str(expr.constant);
  append_terms(true);
  if (!constant_leads && expr.constant != 0) append(expr.constant < 0, str(std::abs(expr.constant)));
  return text;
}

}  // namespace tx::symbolic
