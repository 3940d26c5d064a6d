#include "ir/counted_loop.h"

namespace tx {
namespace {

std::optional<CountedLoop> counted_by(const Node& loop, const Value& test, const Value& flag) {
  if (test.op() != Op::Lt || test.operand(0).dtype() != DType::Int64) return std::nullopt;
  const auto position_of = [&](const Value& value) -> size_t {
    return std::ranges::find(loop.arguments, value) - loop.arguments.begin();
  };
  const Values& next = loop.regions[1].results;
  const Value &counter = test.operand(0), &bound = test.operand(1);
  const size_t position = position_of(counter), carried_bound = position_of(bound);
  const bool is_carried = carried_bound < next.size();
  const bool is_fixed = is_carried ? next[carried_bound] == bound
                                   : bound.node->depth <= loop.depth || kind_of(bound.op()) == OpKind::Generator;
  const bool counts = position < next.size() && next[position].op() == Op::Add &&
                      next[position].operand(0) == counter && uniform_constant(next[position].operand(1)) == 1;
  if (!is_fixed || !counts) return std::nullopt;
  return CountedLoop{position, counter, loop.operands[position], is_carried ? loop.operands[carried_bound] : bound,
                     flag};
}

}  // namespace

std::optional<CountedLoop> CountedLoop::of(const Node& loop) {
  if (loop.op != Op::While) return std::nullopt;
  const Value& test = loop.regions[0].results[0];
  if (test.op() != Op::And) return counted_by(loop, test, {});
  const auto second = counted_by(loop, test.operand(1), test.operand(0));
  return second ? second : counted_by(loop, test.operand(0), test.operand(1));
}

}  // namespace tx
