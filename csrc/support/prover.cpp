#include "support/prover.h"

#include <algorithm>
#include <numeric>

namespace tx::symbolic {
namespace {

constexpr int kMaxCases = 200;
constexpr size_t kMaxRows = 300;
constexpr int64_t kStepsPerEffort = 30'000'000;  // a step is about one coefficient written
constexpr int64_t kStepsPerRow = 24, kStepsPerAtom = 200;

thread_local int open_efforts = 0;
thread_local int64_t steps_left = 0;

// Inequalities `coefficients . columns + constant >= 0` over the integers.
class Inequalities {
 public:
  // Dividing by the common factor rounds the constant down, which is all that is used of integrality.
  void add(Ints coefficients, int64_t constant) {
    steps_left -= kStepsPerRow + std::ssize(coefficients);
    int64_t common = 0;
    for (const int64_t coefficient : coefficients) common = std::gcd(common, coefficient);
    if (common == 0) {
      is_violated_ |= constant < 0;
      return;
    }
    for (int64_t& coefficient : coefficients) coefficient /= common;
    constant = floor_div(constant, common);
    int64_t& tightest = rows_.emplace(std::move(coefficients), constant).first->second;
    tightest = std::min(tightest, constant);
  }

  // By Fourier-Motzkin elimination.
  bool has_no_solution() const {
    Inequalities left = *this;
    while (!left.is_violated_ && !left.rows_.empty() && left.rows_.size() <= kMaxRows && steps_left > 0) {
      left = left.without(left.cheapest_column());
    }
    return left.is_violated_;
  }

 private:
  size_t cheapest_column() const {
    size_t cheapest = 0;
    int64_t least_cost = INT64_MAX;
    for (size_t column = 0; column < rows_.begin()->first.size(); ++column) {
      int64_t below = 0, above = 0;
      bool is_scaled_below = false, is_scaled_above = false;
      for (const auto& [row, constant] : rows_) {
        below += row[column] > 0;
        above += row[column] < 0;
        is_scaled_below |= row[column] > 1;
        is_scaled_above |= row[column] < -1;
      }
      // With factors on both sides, the elimination admits solutions that are not integers.
      const int64_t cost = below * above - below - above + (is_scaled_below && is_scaled_above ? 16 : 0);
      if (below + above > 0 && cost < least_cost) std::tie(cheapest, least_cost) = std::pair(column, cost);
    }
    return cheapest;
  }

  Inequalities without(size_t column) const {
    Inequalities result;
    for (const auto& [lower, lower_constant] : rows_) {
      if (lower[column] == 0) result.add(lower, lower_constant);
      if (lower[column] <= 0) continue;
      for (const auto& [upper, upper_constant] : rows_) {
        if (upper[column] >= 0) continue;
        const auto combine = [lower_scale = -upper[column], upper_scale = lower[column]](int64_t one, int64_t other) {
          return checked_sum(checked_product(one, lower_scale), checked_product(other, upper_scale));
        };
        Ints row(lower.size());
        std::ranges::transform(lower, upper, row.begin(), combine);
        result.add(std::move(row), combine(lower_constant, upper_constant));
        if (result.is_violated_ || result.rows_.size() > kMaxRows) return result;
      }
    }
    return result;
  }

  std::map<Ints, int64_t> rows_;
  bool is_violated_ = false;
};

// Treats each product of atoms as an unknown, adds what its kind implies, and tries the cases of each min, max
// and select in turn.
class Refutation {
 public:
  explicit Refutation(const Facts& facts) {
    for (const Expr& fact : facts) assume(fact);
  }

  bool succeeds() { return refutes(with({}, known_), 0); }

 private:
  void assume(const Expr& fact) {
    steps_left -= kStepsPerAtom * weight_of(fact);
    known_.push_back(fact);
    declare(fact);
  }

  void declare(const Expr& expr) {
    for (const Term& term : expr.terms) {
      const Expr unknown(Term{term.factors, 1});
      if (!columns_.emplace(unknown, columns_.size()).second) continue;
      if (std::ranges::all_of(term.factors, [](const AtomPtr& atom) { return atom->kind == AtomKind::Size; })) {
        assume(unknown);
      } else if (term.factors.size() == 1) {
        describe(unknown, *term.factors[0]);
      }
    }
  }

  void describe(const Expr& unknown, const Atom& atom) {
    const Exprs& operands = atom.operands;
    if (atom.kind == AtomKind::Quotient) {
      const Expr left_over = operands[0] - unknown * atom.number;
      assume(left_over);
      assume(atom.number - 1 - left_over);
    } else if (atom.kind == AtomKind::Remainder) {
      const Expr difference = operands[0] - quotient(operands[0], atom.number) * atom.number - unknown;
      for (const Expr& fact : {difference, -difference, unknown, atom.number - 1 - unknown}) assume(fact);
    } else if (atom.kind == AtomKind::Select) {
      choices_.push_back({{operands[0], unknown - operands[1], operands[1] - unknown},
                          {-operands[0] - 1, unknown - operands[2], operands[2] - unknown}});
      for (const Expr& operand : operands) declare(operand);
    } else if (atom.kind == AtomKind::Max || atom.kind == AtomKind::Min) {
      const int64_t sign = atom.kind == AtomKind::Max ? 1 : -1;
      std::vector<Facts> cases;
      for (const Expr& operand : operands) cases.push_back({(operand - unknown) * sign});
      choices_.push_back(std::move(cases));
      for (const Expr& operand : operands) assume((unknown - operand) * sign);
    }
  }

  Inequalities with(Inequalities system, const Facts& facts) const {
    for (const Expr& fact : facts) {
      Ints row(columns_.size());
      for (const Term& term : fact.terms) row[columns_.at(Expr(Term{term.factors, 1}))] = term.coefficient;
      system.add(std::move(row), fact.constant);
    }
    return system;
  }

  bool refutes(const Inequalities& system, size_t next_choice) {
    if (++cases_ > kMaxCases || steps_left <= 0) return false;
    if (system.has_no_solution()) return true;
    return next_choice < choices_.size() &&
           std::ranges::all_of(
               choices_[next_choice],
               [&](const Facts& facts) { return refutes(with(system, facts), next_choice + 1); });
  }

  std::map<Expr, size_t> columns_;
  Facts known_;
  std::vector<std::vector<Facts>> choices_;  // of each, one case holds
  int cases_ = 0;
};

// Drops the options that never decide, the most complicated first.
Expr prune(const Atom& atom, const Facts& facts) {
  const int64_t sign = atom.kind == AtomKind::Max ? 1 : -1;
  Exprs options = atom.operands, kept;
  std::ranges::stable_sort(options, {}, weight_of);
  const auto is_covered = [&](const Expr& option, const Exprs& others) {
    if (steps_left <= 0) return false;
    Facts it_decides;
    for (const Expr& other : others) it_decides.push_back((option - other) * sign - 1);
    it_decides.insert(it_decides.end(), facts.begin(), facts.end());
    return !others.empty() && is_contradictory(it_decides);
  };
  for (const Expr& option : options) {
    if (is_covered(option, kept)) continue;
    std::erase_if(kept, [&](const Expr& earlier) { return is_covered(earlier, {option}); });
    kept.push_back(option);
  }
  for (size_t k = kept.size(); kept.size() > 2 && k-- > 0;) {
    Exprs others = kept;
    others.erase(others.begin() + k);
    if (is_covered(kept[k], others)) kept = others;
  }
  return extreme(atom.kind, kept);
}

Expr simplify_outermost(const AtomPtr& atom, const Facts& facts) {
  const Exprs& operands = atom->operands;
  switch (atom->kind) {
    case AtomKind::Max:
    case AtomKind::Min: return prune(*atom, facts);
    case AtomKind::Select:
      if (proves_not_negative(operands[0], facts)) return operands[1];
      return proves_not_negative(-operands[0] - 1, facts) ? operands[2] : Expr(atom);
    case AtomKind::Quotient:
    case AtomKind::Remainder: {
      // The dividend may stay between two neighbouring multiples. Those near 0 are the likely ones.
      for (const int64_t whole : {0, 1, -1}) {
        const Expr rest = operands[0] - whole * atom->number;
        if (proves_not_negative(atom->number - 1 - rest, facts) && proves_not_negative(rest, facts)) {
          return atom->kind == AtomKind::Quotient ? whole : rest;
        }
      }
      return Expr(atom);
    }
    default: return Expr(atom);
  }
}

}  // namespace

Effort::Effort() {
  if (open_efforts++ == 0) steps_left = kStepsPerEffort;
}

Effort::~Effort() { --open_efforts; }

Facts inside(const Loops& loops, Facts facts) {
  for (const Loop& loop : loops) {
    facts.push_back(loop.variable - loop.begin);
    facts.push_back(loop.end - 1 - loop.variable);
  }
  return facts;
}

bool is_contradictory(const Facts& facts) {
  const Effort effort;
  if (steps_left <= 0) return false;
  try {
    // That a minimum is at least 0 is several facts, and needs no cases.
    Facts plain;
    const std::function<void(const Expr&)> add = [&](const Expr& fact) {
      const Exprs parts = plain.size() < kMaxRows / 4 ? options_of(fact, AtomKind::Min) : Exprs();
      if (parts.empty()) plain.push_back(fact);
      std::ranges::for_each(parts, add);
    };
    std::ranges::for_each(facts, add);
    return Refutation(plain).succeeds();
  } catch (const Overflow&) {
    return false;
  }
}

bool proves_not_negative(const Expr& claim, const Facts& facts) {
  if (claim.is_constant() && claim.constant >= 0) return true;
  // The claim goes first, so that its cases are tried first.
  Facts denial = {-claim - 1};
  denial.insert(denial.end(), facts.begin(), facts.end());
  return is_contradictory(denial);
}

Expr simplify(const Expr& expr, const Facts& facts) {
  const Effort effort;
  return map_atoms(expr, [&](const AtomPtr& atom) {
    Exprs operands;
    for (const Expr& operand : atom->operands) operands.push_back(simplify(operand, facts));
    return map_atoms(with_operands(atom, std::move(operands)),
                     [&](const AtomPtr& rebuilt) { return simplify_outermost(rebuilt, facts); });
  });
}

}  // namespace tx::symbolic
