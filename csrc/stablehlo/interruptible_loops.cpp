#include "stablehlo/interruptible_loops.h"

#include <algorithm>

#include "ir/rewriter.h"

namespace tx::stablehlo {
namespace {

// In elements computed: some tens of milliseconds.
constexpr double kWorkPerStretch = 1 << 26;
constexpr double kWorkPerNode = 20;
constexpr double kAssumedInnerSteps = 30;
constexpr double kTermsPerElement = 16;  // of a product, which takes about as long as one element of another op

bool holds(const Region& region, Op op) {
  bool is_found = false;
  for_each_node(region, [&](const NodePtr& node) { is_found |= node->op == op; });
  return is_found;
}

bool counts_to_a_bound(const Node& loop) {
  const Value& test = loop.regions[0].results[0];
  if (test.op() != Op::Lt || test.operand(0).dtype() != DType::Int64) return false;
  const auto after_step = [&](const Value& value) {
    const auto found = std::ranges::find(loop.arguments, value);
    return found == loop.arguments.end() ? Value{} : loop.regions[1].results[found - loop.arguments.begin()];
  };
  const Value &counter = test.operand(0), &bound = test.operand(1), next = after_step(counter);
  const bool is_fixed = bound.node->depth <= loop.depth || after_step(bound) == bound;
  return is_fixed && next.node && next.op() == Op::Add && next.operand(0) == counter &&
         uniform_constant(next.operand(1)) == 1;
}

double work_of(const Node& node) {
  double work = kWorkPerNode;
  for (const Type& type : node.types) work += node.regions.empty() ? type.elements() : 0;
  if (node.op == Op::Dot) work *= 1 + node.operands[0].shape().back() / kTermsPerElement;
  if (node.op == Op::Reduce) work += node.operands[0].type().elements();
  for (const Region& region : node.regions) {
    for (const NodePtr& inner : region.nodes)
      work += work_of(*inner) * (inner->op == Op::While ? kAssumedInnerSteps : 1);
  }
  return work;
}

class Splitter : public Rewriter {
  Values rewrite_loop(const Node& node) override {
    // The cond runs once more for each stretch, which a call would show. Ctrl-C reaches such a loop through that call.
    if (counts_to_a_bound(node) || holds(node.regions[0], Op::Call)) return Rewriter::rewrite_loop(node);
    Values initial = replacements({node.operands.begin(), node.operands.begin() + std::ssize(node.arguments)});
    initial.push_back(builder_.constant(true, DType::Bool));
    const Values arguments = arguments_like(initial);
    builder_.open_region();
    Region cond = builder_.close_region({arguments.back()});

    builder_.open_region();
    Values next = write_stretch(node, arguments);
    next.back() = builder_.emit(Op::Eq, {next.back(), word(0)});
    builder_.open_region();
    builder_.effect(Op::Call, {}, {}, {.number = kPollHandler, .name = "poll"}, nullptr);
    Region poll = builder_.close_region({});
    builder_.open_region();
    Region nothing = builder_.close_region({});
    builder_.cond(next.back(), std::move(poll), std::move(nothing));
    Region body = builder_.close_region(next);

    Values results = results_of(builder_.loop(initial, arguments, std::move(cond), std::move(body)));
    results.pop_back();
    return results;
  }

  // The last of `initial` gives way to the steps that are left, which are also the last result.
  Values write_stretch(const Node& node, Values initial) {
    initial.back() = word(static_cast<int64_t>(std::max(1.0, kWorkPerStretch / work_of(node))));
    const Values arguments = arguments_like(initial);
    for (size_t k = 0; k < node.arguments.size(); ++k) replacements_[node.arguments[k]] = arguments[k];

    builder_.open_region();
    rewrite_nodes(node.regions[0]);
    const Value has_steps = builder_.emit(Op::Lt, {word(0), arguments.back()});
    Region cond = builder_.close_region({builder_.emit(Op::And, {replacement(node.regions[0].results[0]), has_steps})});

    builder_.open_region();
    rewrite_nodes(node.regions[1]);
    Values next = replacements(node.regions[1].results);
    next.push_back(builder_.emit(Op::Sub, {arguments.back(), word(1)}));
    Region body = builder_.close_region(next);
    return results_of(builder_.loop(initial, arguments, std::move(cond), std::move(body)));
  }

  Values arguments_like(const Values& values) {
    Values arguments;
    for (const Value& value : values) arguments.push_back(builder_.argument(value.type(), builder_.depth()));
    return arguments;
  }

  Value word(int64_t number) { return builder_.constant(number, DType::Int64); }
};

}  // namespace

Computation make_loops_interruptible(const Computation& computation) {
  return holds(computation.body, Op::Shard) ? computation : Splitter().run(computation);
}

}  // namespace tx::stablehlo
