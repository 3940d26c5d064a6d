// Symbolic integers. Each is held as a polynomial over atoms, so that like terms always cancel.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/error.h"

namespace tx {
using Ints = std::vector<int64_t>;
}

namespace tx::symbolic {

// An integer does not fit in 64 bits, or an expression has grown out of all proportion.
struct Overflow : RuleError {
  using RuleError::RuleError;
};

int64_t checked_sum(int64_t left, int64_t right);
int64_t checked_product(int64_t left, int64_t right);
int64_t floor_div(int64_t value, int64_t positive_divisor);

struct Atom;
using AtomPtr = std::shared_ptr<const Atom>;

struct Term {
  std::vector<AtomPtr> factors;  // sorted, and at least one
  int64_t coefficient;
};

struct Expr {
  Expr(int64_t value = 0) : constant(value) {}
  explicit Expr(AtomPtr atom) : terms{{{std::move(atom)}, 1}} {}
  explicit Expr(Term term) : terms{std::move(term)} {}

  bool is_constant() const { return terms.empty(); }

  int64_t constant = 0;
  std::vector<Term> terms;  // sorted by factors
};
using Exprs = std::vector<Expr>;

enum class AtomKind : uint8_t {
  Size,       // fixed for a run, and never negative. Its name and number are its identity.
  Variable,   // of a loop. number: its identity
  Element,    // of a tensor, which is known only when the program runs. operands: its indices
  Quotient,   // rounded down. number: the divisor
  Remainder,  // of that division
  Max,
  Min,
  Select,  // operands: a test, the value if that is at least 0, the value otherwise
};

struct Atom {
  AtomKind kind;
  int64_t number = 0;
  std::string name;
  Exprs operands;
  std::shared_ptr<const void> tensor;
  int64_t weight = 1;  // the atoms that it would have if written out
};

int compare(const Expr& left, const Expr& right);
inline bool operator==(const Expr& left, const Expr& right) { return compare(left, right) == 0; }
inline bool operator<(const Expr& left, const Expr& right) { return compare(left, right) < 0; }

// These apply the rules that hold everywhere. Those that need facts are in prover.h.
Expr size_named(std::string name, int64_t number = 0);
Expr new_variable(std::string name);
Expr element_of(int64_t id, std::string name, Exprs indices, std::shared_ptr<const void> tensor);
Expr operator+(const Expr& left, const Expr& right);
Expr operator*(const Expr& left, const Expr& right);
inline Expr operator-(const Expr& value) { return value * -1; }
inline Expr operator-(const Expr& left, const Expr& right) { return left + -right; }
Expr product_of(const Exprs& factors);
Expr quotient(const Expr& value, int64_t positive_divisor);
// Nothing unless the division leaves no remainder, whatever the atoms are.
std::optional<Expr> exact_quotient(const Expr& dividend, const Expr& divisor);
Expr remainder(const Expr& value, int64_t positive_divisor);
Expr extreme(AtomKind max_or_min, const Exprs& options);
inline Expr max_of(const Exprs& options) { return extreme(AtomKind::Max, options); }
inline Expr min_of(const Exprs& options) { return extreme(AtomKind::Min, options); }
Expr select(const Expr& test, const Expr& if_not_negative, const Expr& otherwise);
Expr with_operands(const AtomPtr& atom, Exprs operands);

// The one atom that `variable` consists of.
inline const Atom& atom_of(const Expr& variable) { return *variable.terms[0].factors[0]; }
int64_t weight_of(const Expr& expr);

using AtomTest = std::function<bool(const AtomPtr&)>;
// Both look inside atoms too.
bool any_atom(const Expr& expr, const AtomTest& test);
void for_each_atom(const Expr& expr, const std::function<void(const AtomPtr&)>& visit);
bool has(const Expr& expr, AtomKind kind);
bool mentions(const Expr& expr, const Expr& variable);

// Replaces the outermost atoms.
Expr map_atoms(const Expr& expr, const std::function<Expr(const AtomPtr&)>& replace);
using Bindings = std::map<Expr, Expr>;  // by size or variable
Expr substitute(const Expr& expr, const Bindings& bindings);
// `bindings` must give a number for all that `expr` mentions.
int64_t evaluate(const Expr& expr, const Bindings& bindings);

// The k for which `expr - k * variable` does not mention the variable.
std::optional<int64_t> slope_of(const Expr& expr, const Expr& variable);
// Expressions of which `expr` is the largest or the smallest, found by opening one atom that passes the test:
// a - min(b, c) is the largest of a - b and a - c. Empty if there is no such atom.
Exprs options_of(const Expr& expr, AtomKind max_or_min, const AtomTest& test = nullptr);

// Python's syntax. Inside brackets there are no spaces around operators.
std::string text_of(const Expr& expr, bool is_in_brackets = false);

// The variable runs over [begin, end), which may be empty.
struct Loop {
  Expr variable, begin, end;
};
using Loops = std::vector<Loop>;  // outermost first

}  // namespace tx::symbolic
