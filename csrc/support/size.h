// The integers of a tensor's type and of its place in memory: a number, or a formula over a program's symbols.
//
// No answer depends on the values that the symbols will have. Two sizes are equal only if their formulas are. Code that
// needs a number, or an order that cannot be proved, gets NeedsFixedSize, and the program is compiled for each size.
#pragma once

#include <concepts>
#include <ostream>

#include "support/expr.h"

namespace tx {

struct NeedsFixedSize : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Size;
struct Sizes;

template <class T>
concept SizeOrInteger = std::same_as<T, Size> || std::integral<T>;
template <class Left, class Right>
concept SizeOperands = SizeOrInteger<Left> && SizeOrInteger<Right> && !(std::integral<Left> && std::integral<Right>);

class Size {
 public:
  Size() = default;
  template <std::integral Integer>
  Size(Integer number) : number_(static_cast<int64_t>(number)) {}
  explicit Size(const symbolic::Expr& expr);
  // A symbol is never negative.
  static Size symbol(int64_t number);

  bool is_symbolic() const { return formula_; }
  symbolic::Expr expr() const;
  std::string text() const;
  operator int64_t() const { return formula_ ? refuse() : number_; }

  // What a cost is estimated with. A formula counts as long.
  int64_t usual() const { return formula_ ? usual_of_formula() : number_; }
  // With a value, or a size, for each symbol.
  int64_t at(const Ints& values) const;
  Size with(const Sizes& replacements) const;
  // One more than its highest symbol's number.
  int64_t symbol_count() const;
  // Whether it is at least 0 for all values of the symbols. False where no proof is found.
  bool is_surely_not_negative() const { return formula_ ? proves_not_negative() : number_ >= 0; }

  // An order of formulas, for maps. It says nothing of their values.
  std::pair<const void*, int64_t> key() const { return {formula_, number_}; }

  static Size from_key(const void* formula) {
    Size size;
    size.formula_ = static_cast<const Formula*>(formula);
    return size;
  }

  // Numbers wrap, as in generated code.
  static Size sum(const Size& left, const Size& right) {
    if (left.formula_ || right.formula_) return Size(left.expr() + right.expr());
    return static_cast<uint64_t>(left.number_) + static_cast<uint64_t>(right.number_);
  }
  static Size product(const Size& left, const Size& right) {
    if (left.formula_ || right.formula_) return Size(left.expr() * right.expr());
    return static_cast<uint64_t>(left.number_) * static_cast<uint64_t>(right.number_);
  }
  // Of sizes that are not negative. A formula can only divide its multiples.
  static Size quotient(const Size& dividend, const Size& divisor);
  static bool is_less(const Size& left, const Size& right) {
    return left.formula_ || right.formula_ ? proves_less(left, right) : left.number_ < right.number_;
  }

 private:
  struct Formula;

  [[noreturn]] int64_t refuse() const;
  int64_t usual_of_formula() const;
  bool proves_not_negative() const;
  static bool proves_less(const Size& left, const Size& right);

  const Formula* formula_ = nullptr;  // equal formulas are one object, which is never freed
  int64_t number_ = 0;
};

#define TX_SIZE_OPERATOR(Result, symbol, expression)               \
  template <class Left, class Right>                               \
    requires SizeOperands<Left, Right>                             \
  Result operator symbol(const Left& first, const Right& second) { \
    const Size left = first, right = second;                       \
    return expression;                                             \
  }
TX_SIZE_OPERATOR(Size, +, Size::sum(left, right))
TX_SIZE_OPERATOR(Size, *, Size::product(left, right))
TX_SIZE_OPERATOR(Size, -, left + right * -1)
TX_SIZE_OPERATOR(Size, /, Size::quotient(left, right))
TX_SIZE_OPERATOR(Size, %, left - left / right * right)
TX_SIZE_OPERATOR(bool, ==, left.key() == right.key())
TX_SIZE_OPERATOR(bool, !=, left.key() != right.key())
TX_SIZE_OPERATOR(bool, <, Size::is_less(left, right))
TX_SIZE_OPERATOR(bool, >, Size::is_less(right, left))
TX_SIZE_OPERATOR(bool, <=, !Size::is_less(right, left))
TX_SIZE_OPERATOR(bool, >=, !Size::is_less(left, right))
#undef TX_SIZE_OPERATOR

inline Size operator-(const Size& size) { return size * -1; }
inline Size& operator+=(Size& size, const Size& other) { return size = size + other; }
inline Size& operator-=(Size& size, const Size& other) { return size = size - other; }
inline Size& operator*=(Size& size, const Size& other) { return size = size * other; }
inline std::ostream& operator<<(std::ostream& out, const Size& size) { return out << size.text(); }

Size larger(const Size& left, const Size& right);
Size smaller(const Size& left, const Size& right);
inline bool surely_at_most(const Size& left, const Size& right) { return (right - left).is_surely_not_negative(); }
inline bool surely_less(const Size& left, const Size& right) { return surely_at_most(left + 1, right); }
// Nothing unless each term of the dividend has the divisor as a factor, or the whole has.
std::optional<Size> exact_quotient(const Size& dividend, const Size& divisor);

struct Sizes : std::vector<Size> {
  using std::vector<Size>::vector;
  Sizes(const Ints& numbers) : std::vector<Size>(numbers.begin(), numbers.end()) {}
  operator Ints() const { return Ints(begin(), end()); }

  bool is_symbolic() const;
  friend bool operator==(const Sizes& left, const Sizes& right) {
    return std::equal(left.begin(), left.end(), right.begin(), right.end());
  }
};

// A symbol, and the formula over the others that it must be for two sizes to be equal.
struct Solution {
  int64_t symbol;
  Size value;
};
// The latest symbol for which there is one.
std::optional<Solution> solve(const Size& left, const Size& right);

}  // namespace tx
