// Writes a size's formula as int64 operations, in whichever language the caller writes.
#pragma once

#include "ir/op_table.h"
#include "support/size.h"

namespace tx {

// The writer has constant(number), symbol(number) and apply(op, left, right).
template <class Writer>
auto write_formula(const symbolic::Expr& expr, Writer& out) -> decltype(out.constant(0)) {
  using symbolic::AtomKind;
  const auto write_atom = [&](const symbolic::Atom& atom) {
    if (atom.kind == AtomKind::Size) return out.symbol(atom.number);
    auto result = write_formula(atom.operands[0], out);
    for (size_t k = 1; k < atom.operands.size(); ++k)
      result = out.apply(atom.kind == AtomKind::Max ? Op::Max : Op::Min, result, write_formula(atom.operands[k], out));
    if (atom.kind != AtomKind::Quotient) return result;
    // The op rounds toward zero, and the formula down.
    if (!Size(atom.operands[0]).is_surely_not_negative()) {
      const auto sign = out.apply(Op::Max, out.apply(Op::Min, result, out.constant(0)), out.constant(-1));
      result = out.apply(Op::Add, result, out.apply(Op::Mul, sign, out.constant(atom.number - 1)));
    }
    return out.apply(Op::Div, result, out.constant(atom.number));
  };
  std::optional<decltype(out.constant(0))> sum;
  if (expr.constant != 0 || expr.is_constant()) sum = out.constant(expr.constant);
  for (const symbolic::Term& term : expr.terms) {
    auto product = write_atom(*term.factors[0]);
    for (size_t k = 1; k < term.factors.size(); ++k)
      product = out.apply(Op::Mul, product, write_atom(*term.factors[k]));
    if (term.coefficient != 1) product = out.apply(Op::Mul, product, out.constant(term.coefficient));
    sum = sum ? out.apply(Op::Add, *sum, product) : product;
  }
  return *sum;
}

}  // namespace tx
