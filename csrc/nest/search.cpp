#include "nest/search.h"

#include <algorithm>

#include "nest/integers.h"

namespace tx::nest {
namespace {

constexpr int kMaxBoxes = 20000;

Span span_of(const AtomPtr& atom, const Box& box) {
  std::vector<Span> operands;
  for (const Expr& operand : atom->operands) operands.push_back(span_of(operand, box));
  switch (atom->kind) {
    case AtomKind::Size:
    case AtomKind::Variable: return box.at(Expr(atom));
    case AtomKind::Element: return {-kDataLimit, kDataLimit};
    case AtomKind::Quotient:
    case AtomKind::Remainder: {
      const auto [lowest, highest] = operands[0];
      const Span whole{floor_div(lowest, atom->number), floor_div(highest, atom->number)};
      if (atom->kind == AtomKind::Quotient) return whole;
      if (whole.lowest != whole.highest) return {0, atom->number - 1};
      const int64_t base = checked_product(whole.lowest, atom->number);
      return {lowest - base, highest - base};
    }
    case AtomKind::Select:
      if (operands[0].lowest >= 0) return operands[1];
      if (operands[0].highest < 0) return operands[2];
      return {std::min(operands[1].lowest, operands[2].lowest), std::max(operands[1].highest, operands[2].highest)};
    default: break;
  }
  const auto pick = [&](int64_t one, int64_t other) {
    return atom->kind == AtomKind::Max ? std::max(one, other) : std::min(one, other);
  };
  Span span = operands[0];
  for (const Span& option : operands) span = {pick(span.lowest, option.lowest), pick(span.highest, option.highest)};
  return span;
}

class Search {
 public:
  explicit Search(const Loops& loops) : loops_(loops) {}

  SearchResult find(const Expr& test) {
    Box box;
    for (const Loop& loop : loops_) {
      const Span span{span_of(loop.begin, box).lowest, span_of(loop.end, box).highest - 1};
      if (span.lowest > span.highest) return {};
      box[loop.variable] = span;
    }
    wanted_ = inside(loops_, {test});
    const std::optional<Bindings> step = find_in(box);
    return {step, !step && boxes_ > kMaxBoxes};
  }

 private:
  bool may_hold(const Box& box) const {
    return std::ranges::all_of(wanted_, [&](const Expr& wanted) { return span_of(wanted, box).highest >= 0; });
  }

  bool is_refuted(const Box& box) const {
    Facts facts = wanted_;
    for (const auto& [variable, span] : box) facts = inside({{variable, span.lowest, span.highest + 1}}, facts);
    return is_contradictory(facts);
  }

  std::optional<Bindings> find_in(Box box) {
    if (++boxes_ > kMaxBoxes || !may_hold(box)) return std::nullopt;
    // Spans are exact at a point.
    Box corner = box;
    for (auto& [variable, span] : corner) span.highest = span.lowest;
    if (may_hold(corner)) {
      Bindings step;
      for (const auto& [variable, span] : corner) step[variable] = span.lowest;
      return step;
    }
    if (is_refuted(box)) return std::nullopt;
    const auto width = [](const auto& entry) { return checked_sum(entry.second.highest, -entry.second.lowest); };
    const auto widest = std::ranges::max_element(box, {}, width);
    const auto [lowest, highest] = widest->second;
    const int64_t middle = lowest + width(*widest) / 2;
    widest->second = {lowest, middle};
    if (auto step = find_in(box)) return step;
    widest->second = {middle + 1, highest};
    return find_in(box);
  }

  const Effort effort_;
  const Loops& loops_;
  Facts wanted_;
  int boxes_ = 0;
};

}  // namespace

Span span_of(const Expr& expr, const Box& box) {
  Span sum{expr.constant, expr.constant};
  for (const Term& term : expr.terms) {
    Span product{term.coefficient, term.coefficient};
    for (const AtomPtr& factor : term.factors) {
      const auto [lowest, highest] = span_of(factor, box);
      std::tie(product.lowest, product.highest) =
          std::minmax({checked_product(product.lowest, lowest), checked_product(product.lowest, highest),
                       checked_product(product.highest, lowest), checked_product(product.highest, highest)});
    }
    sum = {checked_sum(sum.lowest, product.lowest), checked_sum(sum.highest, product.highest)};
  }
  return sum;
}

SearchResult find_step(const Expr& test, const Loops& loops) { return Search(loops).find(test); }

int64_t largest_size(const Expr& size, const Loops& loops, int64_t bound) {
  Search search(loops);
  int64_t reached = 0;
  // The bound is often reached, so it is tried first.
  for (int64_t target = bound; reached < bound; target = bound - (bound - reached) / 2) {
    const SearchResult result = search.find(size - target);
    if (result.gave_up) break;
    if (result.step) {
      reached = evaluate(size, *result.step);
      TX_ASSERT(reached <= bound, "the bound of ", text_of(size), " is too small");
    } else {
      bound = target - 1;
    }
  }
  return std::max<int64_t>(bound, 0);
}

Loops substitute(Loops loops, const Bindings& bindings) {
  for (Loop& loop : loops) loop = {loop.variable, substitute(loop.begin, bindings), substitute(loop.end, bindings)};
  return loops;
}

bool has(const Loops& loops, AtomKind kind) {
  return std::ranges::any_of(loops, [&](const Loop& loop) { return has(loop.begin, kind) || has(loop.end, kind); });
}

}  // namespace tx::nest
