#include "transforms/integers.h"

#include <set>

#include "ir/builder.h"

namespace tx {
namespace {

// These bound the recursion, and the solver's time. Past them, less is known.
constexpr int kDeepestExpression = 32;
constexpr size_t kMostUnknowns = 24;

}  // namespace

const Affine& Integers::of(const Value& value) {
  if (const auto found = forms_.find(value); found != forms_.end()) return found->second;
  ++depth_;
  Affine form = take_apart(value);
  --depth_;
  return forms_[value] = std::move(form);
}

Affine Integers::of(const Size& size) {
  if (!size.is_symbolic()) return {size};
  const symbolic::Expr expr = size.expr();
  Affine form{expr.constant};
  for (const symbolic::Term& term : expr.terms) {
    const Size product(symbolic::Expr(symbolic::Term{term.factors, 1}));
    const auto [entry, is_new] = products_.emplace(product.key(), unknowns_.size());
    if (is_new) unknowns_.push_back(Builder().integer(product));
    form.terms[entry->second] = term.coefficient;
  }
  return form;
}

Affine Integers::take_apart(const Value& value) {
  if (is_size(value)) return of(*size_in(value));
  if (const auto number = known(value)) return {*number};
  if (depth_ < kDeepestExpression && is_exact(value)) {
    switch (value.op()) {
      case Op::Add: return of(value.operand(0)) + of(value.operand(1));
      case Op::Sub: return of(value.operand(0)) - of(value.operand(1));
      case Op::Neg: return of(value.operand(0)) * -1;
      case Op::Reshape:
      case Op::Broadcast: return of(value.operand(0));
      case Op::Mul:
        for (const int side : {0, 1}) {
          const Affine& scale = of(value.operand(side));
          if (scale.terms.empty()) return of(value.operand(1 - side)) * scale.constant;
        }
        break;
      default: break;
    }
  }
  unknowns_.push_back(value);
  return Affine::of(static_cast<int>(unknowns_.size()) - 1);
}

Constraints Integers::assuming(const Value& predicate, bool truth) {
  const Op op = predicate.op();
  if (op == Op::Not) return assuming(predicate.operand(0), !truth);
  if (op == (truth ? Op::And : Op::Or) && depth_ < kDeepestExpression / 8) {
    ++depth_;
    Constraints both = assuming(predicate.operand(0), truth);
    for (Affine& constraint : assuming(predicate.operand(1), truth)) both.push_back(std::move(constraint));
    --depth_;
    return both;
  }
  const bool compares = op == Op::Lt || op == Op::Le || op == (truth ? Op::Eq : Op::Ne);
  if (!compares || predicate.operand(0).dtype() != DType::Int64) return {};
  const Affine gap = of(predicate.operand(1)) - of(predicate.operand(0));
  if (op == Op::Eq || op == Op::Ne) return {gap, gap * -1};
  return {truth ? gap - (op == Op::Lt) : gap * -1 - (op == Op::Le)};
}

Constraints Integers::bounds_of(int unknown) {
  const Value value = value_of(unknown);
  const Affine own = Affine::of(unknown);
  if (value.op() == Op::Size) {
    const symbolic::Expr expr = value.as<attr::Formula>().size.expr();
    const symbolic::Atom& atom = atom_of(expr);
    if (expr.terms[0].factors.size() > 1 || atom.kind != symbolic::AtomKind::Quotient) return {};
    const Affine rest = of(Size(atom.operands[0])) - own * atom.number;
    return {rest, Affine{atom.number - 1} - rest};
  }
  if (value.op() == Op::Min) return {of(value.operand(0)) - own, of(value.operand(1)) - own};
  if (value.op() == Op::Max) return {own - of(value.operand(0)), own - of(value.operand(1))};
  const auto found = loops_.find(value);
  if (found == loops_.end()) return {};
  const Affine begin = of(found->second.begin);
  Value end = found->second.end;
  // A count is kept from being negative, which makes no difference while there is a step.
  if (end.op() == Op::Max) {
    const Affine slack = begin - of(end.operand(1));
    if (slack.terms.empty() && slack.constant >= 0) end = Value(end.operand(0));
  }
  return {own - begin, of(end) - own - 1};
}

Constraints Integers::completed(Constraints constraints) {
  std::set<int> seen;
  for (size_t k = 0; k < constraints.size(); ++k) {
    for (const auto& [unknown, factor] : std::map(constraints[k].terms)) {
      if (seen.size() >= kMostUnknowns || !seen.insert(unknown).second) continue;
      for (Affine& bound : bounds_of(unknown)) constraints.push_back(std::move(bound));
    }
  }
  return constraints;
}

std::span<const Value> starts_of(const Node& node) {
  const bool is_update = node.op == Op::UpdateSlice || node.op == Op::UpdateWindow;
  if (!is_update && node.op != Op::DynamicSlice) return {};
  return std::span(node.operands).subspan(1 + is_update, node.type().rank());
}

bool is_same_part(const Node& view, const Node& update) {
  const bool is_slice = view.op == Op::Slice || view.op == Op::DynamicSlice;
  if (!is_slice || update.op != Op::UpdateSlice || view.type() != update.operands[1].type()) return false;
  if (view.op == Op::DynamicSlice)
    return product(update.as<attr::Update>().steps) == 1 && std::ranges::equal(starts_of(view), starts_of(update));
  return view.as<attr::Slice>().steps == update.as<attr::Update>().steps &&
         std::ranges::equal(view.as<attr::Slice>().starts, starts_of(update),
                            [](const Size& start, const Value& given) { return size_in(given) == start; });
}

}  // namespace tx
