#include "nest/maximum.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

namespace tx::nest {
namespace {

constexpr int64_t kMaxPeriod = 64;
constexpr size_t kMaxPieces = 64;
constexpr int64_t kMaxCandidateWeight = 1500;  // of all candidates together
constexpr int64_t kMaxResultWeight = 300;
constexpr int kMaxOpenedAtoms = 200;

using Bound = std::optional<Expr>;

Expr quotient_rounded_up(const Expr& value, int64_t divisor) { return quotient(value + (divisor - 1), divisor); }

// Bounds an expression by one that lacks certain atoms, from what is known of each alone.
class Loosener {
 public:
  // Each atom that passes the test lies in [lowest, highest].
  Loosener(AtomTest is_unwanted, Bound lowest, Bound highest)
      : is_unwanted_(std::move(is_unwanted)), lowest_(std::move(lowest)), highest_(std::move(highest)) {}

  Bound above(const Expr& expr) {
    if (!is_affected(expr)) return expr;
    // Opening a min or a max lets its options cancel against the terms around it.
    for (const AtomKind kind : {AtomKind::Max, AtomKind::Min}) {
      if (opened_atoms_ >= kMaxOpenedAtoms) break;
      const Exprs options = options_of(expr, kind, [&](const AtomPtr& atom) { return is_affected(Expr(atom)); });
      if (options.empty()) continue;
      ++opened_atoms_;
      return side_of_extreme(kind, options, 1);
    }
    Expr sum = expr.constant;
    for (const Term& term : expr.terms) {
      const Bound part = side_of_product(term.factors, term.coefficient > 0 ? 1 : -1);
      if (!part) return std::nullopt;
      sum = sum + *part * term.coefficient;
    }
    return sum;
  }

 private:
  bool is_affected(const Expr& expr) const { return any_atom(expr, is_unwanted_); }

  // A sign of 1 asks for the upper bound, and -1 for the lower.
  Bound side(const Expr& expr, int64_t sign) {
    const Bound bound = above(expr * sign);
    return bound ? Bound(*bound * sign) : bound;
  }

  Bound side_of_extreme(AtomKind kind, const Exprs& options, int64_t sign) {
    const bool needs_all = (kind == AtomKind::Max) == (sign > 0);
    Exprs bounds;
    for (const Expr& option : options) {
      if (const Bound bound = side(option, sign)) bounds.push_back(*bound);
    }
    if (bounds.size() < (needs_all ? options.size() : 1)) return std::nullopt;
    return extreme(kind, bounds);
  }

  Bound side_of_atom(const AtomPtr& atom, int64_t sign) {
    if (is_unwanted_(atom)) return sign > 0 ? highest_ : lowest_;
    if (!is_affected(Expr(atom))) return Expr(atom);
    const Exprs& operands = atom->operands;
    switch (atom->kind) {
      case AtomKind::Quotient: {
        const Bound dividend = side(operands[0], sign);
        return dividend ? Bound(quotient(*dividend, atom->number)) : dividend;
      }
      case AtomKind::Remainder: return sign > 0 ? atom->number - 1 : 0;
      case AtomKind::Select:
        return side_of_extreme(sign > 0 ? AtomKind::Max : AtomKind::Min, {operands[1], operands[2]}, sign);
      case AtomKind::Element: return std::nullopt;
      default: return side_of_extreme(atom->kind, operands, sign);
    }
  }

  Bound side_of_product(const std::vector<AtomPtr>& factors, int64_t sign) {
    if (factors.size() == 1) return side_of_atom(factors[0], sign);
    std::set<Expr> corners = {1};
    for (const AtomPtr& factor : factors) {
      const Bound lowest = side_of_atom(factor, -1), highest = side_of_atom(factor, 1);
      if (!lowest || !highest || corners.size() > kMaxPieces) return std::nullopt;
      for (const Expr& corner : std::exchange(corners, {})) corners.insert({corner * *lowest, corner * *highest});
    }
    return extreme(sign > 0 ? AtomKind::Max : AtomKind::Min, {corners.begin(), corners.end()});
  }

  const AtomTest is_unwanted_;
  const Bound lowest_, highest_;
  int opened_atoms_ = 0;
};

// A set of these says how an expression may move as a variable grows.
enum Trend { kRises = 1, kFalls = 2, kEither = kRises | kFalls };

int mirrored(int trend) { return trend == kRises ? kFalls : trend == kFalls ? kRises : trend; }

int trend_of(const Expr& expr, const Expr& variable, const Facts& facts);

int trend_of(const AtomPtr& atom, const Expr& variable, const Facts& facts) {
  if (!mentions(Expr(atom), variable)) return 0;
  if (atom->kind == AtomKind::Variable) return kRises;
  if (atom->kind == AtomKind::Remainder || atom->kind == AtomKind::Element) return kEither;
  if (atom->kind == AtomKind::Select && mentions(atom->operands[0], variable)) return kEither;
  int trend = 0;
  for (const Expr& operand : atom->operands) trend |= trend_of(operand, variable, facts);
  return trend;
}

int trend_of(const Expr& expr, const Expr& variable, const Facts& facts) {
  int trend = 0;
  for (const Term& term : expr.terms) {
    int of_product = 0;
    for (const AtomPtr& factor : term.factors) of_product |= trend_of(factor, variable, facts);
    const auto may_be_negative = [&](const AtomPtr& factor) { return !proves_not_negative(Expr(factor), facts); };
    if (of_product && term.factors.size() > 1 && std::ranges::any_of(term.factors, may_be_negative)) return kEither;
    trend |= term.coefficient > 0 ? of_product : mirrored(of_product);
  }
  return trend;
}

// Splits an expression into pieces that are linear in a variable, and notes where one may give way to another.
class Pieces {
 public:
  explicit Pieces(Expr variable) : variable_(std::move(variable)) {}

  // Empty if it is not piecewise linear. If a division is to blame, `missing_period` is above 1.
  std::set<Expr> of(const Expr& expr) {
    std::set<Expr> sums = {expr.constant};
    for (const Term& term : expr.terms) {
      std::set<Expr> parts;
      if (slope_of(Expr(term), variable_)) {
        parts = {Expr(Term{term.factors, 1})};
      } else if (term.factors.size() == 1) {
        parts = of(term.factors[0]);
      }
      if (sums.size() * parts.size() > kMaxPieces) return {};
      for (const Expr& sum : std::exchange(sums, {})) {
        for (const Expr& part : parts) sums.insert(sum + part * term.coefficient);
      }
    }
    return sums;
  }

  std::set<Expr> turns;  // the values of the variable on each side of such a place
  int64_t missing_period = 1;

 private:
  std::set<Expr> of(const AtomPtr& atom) {
    std::vector<std::set<Expr>> operands;
    for (const Expr& operand : atom->operands) {
      if (operands.emplace_back(of(operand)).empty()) return {};
    }
    std::set<Expr> pieces;
    if (atom->kind == AtomKind::Quotient || atom->kind == AtomKind::Remainder) {
      for (const Expr& dividend : operands[0]) {
        const int64_t period = atom->number / std::gcd(atom->number, *slope_of(dividend, variable_));
        if (period > 1) return missing_period = period, std::set<Expr>();
        pieces.insert(with_operands(atom, {dividend}));
      }
    } else if (atom->kind == AtomKind::Select) {
      for (const Expr& test : operands[0]) note_change_of_sign(test);
      for (const int side : {1, 2}) pieces.merge(operands[side]);
    } else if (atom->kind != AtomKind::Element) {
      for (std::set<Expr>& options : operands) {
        for (const Expr& option : options) {
          for (const Expr& rival : pieces) note_change_of_sign(option - rival);
        }
        pieces.merge(options);
      }
    }
    return pieces;
  }

  void note_change_of_sign(const Expr& line) {
    const int64_t slope = *slope_of(line, variable_);
    if (slope == 0) return;
    const Expr offset = line - variable_ * slope;
    const Expr before = slope > 0 ? quotient_rounded_up(-offset, slope) - 1 : quotient(offset, -slope);
    turns.insert({before, before + 1});
  }

  const Expr variable_;
};

// Values of the variable, one of which gives the maximum once it is clamped to [first, last]. Among the values with
// one remainder by the period, the expression is linear between turns, so it peaks at a turn or at an end.
std::optional<std::set<Expr>> candidates_for(const Expr& expr, const Expr& variable, const Expr& first,
                                             const Expr& last, int64_t period = 1) {
  std::set<Expr> candidates;
  for (int64_t phase = 0; phase < period; ++phase) {
    const Expr point = variable * period + phase;
    Pieces pieces(variable);
    if (pieces.of(substitute(expr, {{variable, point}})).empty()) {
      if (pieces.missing_period == 1 || pieces.missing_period > kMaxPeriod / period) return std::nullopt;
      return candidates_for(expr, variable, first, last, period * pieces.missing_period);
    }
    candidates.insert({first + phase, last - phase});
    for (const Expr& turn : pieces.turns) candidates.insert(turn * period + phase);
  }
  return candidates;
}

// Removes the loops' variables, innermost first.
class Maximiser {
 public:
  Maximiser(const Loops& loops, const Facts& outside) : loops_(loops), outside_(outside) {}

  Maximum run(const Expr& expr) {
    Bound value = simplify(expr, inside(loops_, outside_));
    while (value && !loops_.empty()) {
      const Loop loop = loops_.back();
      loops_.pop_back();
      narrow_to_steps_that_count(loop);
      value = over_variable(*value);
      if (value) value = simplify(*value, facts_);
      if (value && weight_of(*value) > kMaxResultWeight) throw Overflow("A maximum is too large");
    }
    return {value, is_exact_ && value, has_a_step_ && conditions_.empty() && value};
  }

 private:
  // A step counts only if the loops inside it have a step too.
  void narrow_to_steps_that_count(const Loop& loop) {
    variable_ = loop.variable;
    facts_ = inside(loops_, outside_);
    Exprs firsts = {loop.begin}, lasts = {loop.end - 1};
    for (const Expr& condition : std::exchange(conditions_, {})) {
      const std::optional<int64_t> slope = slope_of(condition, variable_);
      if (!slope) {
        is_exact_ = has_a_step_ = false;
      } else if (*slope == 0) {
        require(condition);
      } else if (const Expr offset = condition - variable_ * *slope; *slope > 0) {
        firsts.push_back(quotient_rounded_up(-offset, *slope));
      } else {
        lasts.push_back(quotient(offset, -*slope));
      }
    }
    first_ = simplify(max_of(firsts), facts_);
    last_ = simplify(min_of(lasts), facts_);
    require(last_ - first_);
    facts_.insert(facts_.end(), conditions_.begin(), conditions_.end());
  }

  // Notes that a step needs `condition >= 0`, as linear conditions where it can.
  void require(const Expr& condition) {
    if (proves_not_negative(condition, facts_)) return;
    if (const Exprs parts = options_of(condition, AtomKind::Min); !parts.empty() && conditions_.size() < kMaxPieces) {
      for (const Expr& part : parts) require(part);
      return;
    }
    Exprs ways = options_of(condition, AtomKind::Max);
    std::erase_if(ways, [&](const Expr& way) { return proves_not_negative(-way - 1, facts_); });
    if (ways.size() == 1) return require(ways[0]);
    for (const Term& term : condition.terms) {
      const Atom& atom = *term.factors[0];
      if (term.factors.size() > 1 || atom.kind != AtomKind::Quotient || std::abs(term.coefficient) != 1) continue;
      const Expr rest = (condition - Expr(term)) * atom.number;
      return require(term.coefficient > 0 ? rest + atom.operands[0] : rest + (atom.number - 1) - atom.operands[0]);
    }
    conditions_.push_back(condition);
  }

  Expr at(const Expr& expr, const Expr& point) const { return substitute(expr, {{variable_, point}}); }

  Bound over_variable(const Expr& expr) {
    const auto varies = [&](const AtomPtr& atom) { return mentions(Expr(atom), variable_); };
    const auto is_varying_data = [&](const AtomPtr& atom) { return atom->kind == AtomKind::Element && varies(atom); };
    if (any_atom(expr, is_varying_data)) {
      is_exact_ = false;
      const Bound bound = Loosener(is_varying_data, {}, {}).above(expr);
      return bound ? over_variable(*bound) : bound;
    }
    const int trend = trend_of(expr, variable_, inside({{variable_, first_, last_ + 1}}, facts_));
    if (trend != kEither) return at(expr, trend == kRises ? last_ : first_);

    Exprs peaks = opened_atoms_++ < kMaxOpenedAtoms ? options_of(expr, AtomKind::Max, varies) : Exprs();
    for (Expr& option : peaks) {
      const Bound peak = over_variable(option);
      if (!peak) return peak;
      option = *peak;
    }
    if (!peaks.empty()) return max_of(peaks);

    if (const Bound peak = over_candidates(expr)) return peak;
    is_exact_ = false;
    return Loosener([&](const AtomPtr& atom) { return Expr(atom) == variable_; }, first_, last_).above(expr);
  }

  Bound over_candidates(const Expr& expr) const {
    const auto candidates = candidates_for(expr, variable_, first_, last_);
    if (!candidates) return std::nullopt;
    std::set<Expr> points, values;
    for (const Expr& candidate : *candidates) {
      points.insert(simplify(min_of({simplify(max_of({candidate, first_}), facts_), last_}), facts_));
    }
    int64_t weight = 0;
    for (const Expr& point : points) {
      const Expr value = at(expr, point);
      if ((weight += weight_of(value)) > kMaxCandidateWeight) return std::nullopt;
      values.insert(value);
    }
    return max_of({values.begin(), values.end()});
  }

  Loops loops_;  // those that remain
  const Facts& outside_;
  Expr variable_, first_, last_;
  Facts facts_;       // around the loop that is being removed, given that it has a step
  Facts conditions_;  // under which the removed loops have a step
  bool is_exact_ = true, has_a_step_ = true;
  int opened_atoms_ = 0;
};

// Cruder, but its result stays small.
Bound loosen_over(Expr expr, const Loops& loops, const Facts& outside) try {
  for (auto loop = loops.rbegin(); loop != loops.rend(); ++loop) {
    const auto is_variable = [&](const AtomPtr& atom) { return Expr(atom) == loop->variable; };
    const Bound bound = Loosener(is_variable, loop->begin, loop->end - 1).above(expr);
    if (!bound) return bound;
    expr = simplify(*bound, inside(loops, outside));
  }
  return expr;
} catch (const Overflow&) {
  return std::nullopt;
}

}  // namespace

Maximum maximum_over(const Expr& expr, const Loops& loops, const Facts& outside) {
  try {
    const Effort effort;
    return Maximiser(loops, outside).run(expr);
  } catch (const Overflow&) {
    return {loosen_over(expr, loops, outside), false, false};
  }
}

std::optional<Expr> bound_without_data(const Expr& expr) {
  return Loosener([](const AtomPtr& atom) { return atom->kind == AtomKind::Element; }, {}, {}).above(expr);
}

}  // namespace tx::nest
