#include "ir/rewriter.h"
#include "transforms/dependences.h"
#include "transforms/passes.h"

namespace tx {
namespace {

// A counted loop whose body is one counted loop with fixed bounds, and scalars that are computed before it.
struct PerfectNest {
  CountedLoop outer, inner;
  const Node* loop;
  size_t carry, inner_carry;  // the one tensor that they update
};

std::optional<PerfectNest> as_perfect_nest(const Node& node) {
  const auto outer = CountedLoop::of(node);
  if (!outer || outer->flag.node || node.has_effects || node.arguments.size() != 2) return std::nullopt;
  const size_t carry = 1 - outer->position;
  const Value& result = node.regions[1].results[carry];
  const auto inner = CountedLoop::of(*result.node);
  if (!inner || inner->flag.node || result.node->arguments.size() != 2 ||
      result.operand(result.index) != node.arguments[carry])
    return std::nullopt;
  const auto is_scalar = [&](const NodePtr& other) {
    return other == result.node || (other->regions.empty() && other->type().elements() == 1);
  };
  const bool has_fixed_bounds = inner->begin.node->depth <= node.depth && inner->end.node->depth <= node.depth;
  if (!has_fixed_bounds || !std::ranges::all_of(node.regions[1].nodes, is_scalar)) return std::nullopt;
  return PerfectNest{*outer, *inner, result.node.get(), carry, static_cast<size_t>(result.index)};
}

// Whether the inner loop goes along a row that every step of the outer one updates again.
bool accumulates_in_row(const Node& node, const PerfectNest& nest) {
  const Value& update = nest.loop->regions[1].results[nest.inner_carry];
  if (update.op() != Op::UpdateSlice || update.operand(0).op() != Op::Argument ||
      update.operand(1).type().elements() != 1)
    return false;
  Integers integers;
  const Affine counter = integers.of(nest.inner.counter);
  for (const Value& start : starts_of(*update.node)) {
    const Affine rest = integers.of(start) - counter * (&start == &starts_of(*update.node).back());
    for (const auto& [unknown, factor] : rest.terms) {
      if (integers.value_of(unknown).node->depth > node.depth) return false;
    }
  }
  return true;
}

class Interchanger : public Rewriter {
  Values rewrite_loop(const Node& node) override {
    const auto nest = as_perfect_nest(node);
    if (!nest || !accumulates_in_row(node, *nest)) return Rewriter::rewrite_loop(node);
    const Value turned = counted_loop(nest->inner, replacement(node.operands[nest->carry]), [&](const Value& tensor) {
      return counted_loop(nest->outer, tensor, [&](const Value& given) { return step(node, *nest, given); });
    });
    // The nest may have to be rewritten again as it is, with any loops inside it.
    for_each_node(node.regions[1], [&](const NodePtr& inner) {
      for (const Value& result : results_of(inner)) replacements_.erase(result);
    });
    // The order of the steps at one position in the row is kept, so it is right if those at different ones never meet.
    Integers integers;
    const CountedLoop counted = *CountedLoop::of(*turned.node);
    integers.enter(counted);
    integers.enter(*CountedLoop::of(*turned.node->regions[1].results[1].node));
    const Dependences found = find_dependences(*turned.node, counted, integers);
    if (!found.is_independent || found.pivot) return Rewriter::rewrite_loop(node);
    Values results(2, turned);
    results[nest->outer.position] =
        builder_.emit(Op::Max, {replacement(nest->outer.begin), replacement(nest->outer.end)});
    return results;
  }

  Value counted_loop(const CountedLoop& like, const Value& tensor, const std::function<Value(const Value&)>& body) {
    const Values initial = {replacement(like.begin), tensor}, arguments = arguments_like(initial);
    replacements_[like.counter] = arguments[0];
    builder_.open_region();
    Region cond = builder_.close_region({builder_.emit(Op::Lt, {arguments[0], replacement(like.end)})});
    builder_.open_region();
    const Value updated = body(arguments[1]);
    return {builder_.loop(initial, arguments, std::move(cond),
                          builder_.close_region({builder_.emit(Op::Add, {arguments[0], word(1)}), updated})),
            1};
  }

  Value step(const Node& node, const PerfectNest& nest, const Value& tensor) {
    replacements_[node.arguments[nest.carry]] = replacements_[nest.loop->arguments[nest.inner_carry]] = tensor;
    Region before = node.regions[1];
    std::erase_if(before.nodes, [&](const NodePtr& other) { return other.get() == nest.loop; });
    rewrite_nodes(before);
    rewrite_nodes(nest.loop->regions[1]);
    return replacement(nest.loop->regions[1].results[nest.inner_carry]);
  }
};

}  // namespace

Computation interchange_loops(const Computation& computation) { return Interchanger().run(computation); }

}  // namespace tx
