#include "ir/rewriter.h"

#include "support/error.h"

namespace tx {

Computation Rewriter::run(const Computation& computation) {
  for (const Value& parameter : computation.parameters) replacements_[parameter] = parameter;
  return {computation.name, computation.parameters, rewrite_body(computation.body), computation.written};
}

Value Rewriter::rewrite(const Node& node, Values operands) {
  return builder_.emit(node.op, std::move(operands), node.attributes);
}

Values Rewriter::rewrite_effect(const Node& node, Values operands) {
  return results_of(builder_.effect(node.op, std::move(operands), node.types, node.as<attr::Effect>(), node.payload));
}

Values Rewriter::rewrite_loop(const Node& node) {
  const Values initial = initial_carries(node), arguments = arguments_like(initial);
  bind_arguments(node, arguments);
  Region cond = rewrite_region(node, node.regions[0], node.regions[0].results);
  Region body = rewrite_region(node, node.regions[1], node.regions[1].results);
  return results_of(builder_.loop(initial, arguments, std::move(cond), std::move(body)));
}

Values Rewriter::rewrite_cond(const Node& node) {
  Region on_true = rewrite_region(node, node.regions[0], node.regions[0].results);
  Region on_false = rewrite_region(node, node.regions[1], node.regions[1].results);
  return results_of(builder_.cond(replacement(node.operands[0]), std::move(on_true), std::move(on_false)));
}

Values Rewriter::rewrite_composite(const Node& node) { return copy_composite(node, node.regions.size()); }

Values Rewriter::copy_composite(const Node& node, size_t count) {
  const Values arguments = arguments_like(replacements(node.operands));
  bind_arguments(node, arguments);
  std::vector<Region> regions;
  for (size_t k = 0; k < count; ++k) regions.push_back(rewrite_region(node, node.regions[k], node.regions[k].results));
  return results_of(
      builder_.composite(replacements(node.operands), node.as<attr::Composite>(), arguments, std::move(regions)));
}

Values Rewriter::inline_composite(const Node& node, const Region& region) {
  bind_arguments(node, replacements(node.operands));
  rewrite_nodes(region);
  return replacements(region.results);
}

Region Rewriter::rewrite_body(const Region& region) {
  rewrite_nodes(region);
  return collect_region(replacements(region.results), builder_.take_effects(), 0);
}

Region Rewriter::rewrite_region(const Node& owner, const Region& region, const Values& results) {
  enclosing_.push_back(&owner);
  builder_.open_region();
  rewrite_nodes(region);
  enclosing_.pop_back();
  builder_.location = location_of(owner);
  return builder_.close_region(replacements(results));
}

void Rewriter::rewrite_nodes(const Region& region) {
  for (const NodePtr& node : region.nodes) {
    if (node->types.size() == 1 && !node->has_effects && replacements_.contains({node})) continue;
    builder_.location = location_of(*node);
    Values results;
    if (node->op == Op::While) {
      results = rewrite_loop(*node);
    } else if (node->op == Op::Cond) {
      results = rewrite_cond(*node);
    } else if (node->op == Op::Composite) {
      results = rewrite_composite(*node);
    } else if (node->has_effects) {
      results = rewrite_effect(*node, replacements(node->operands));
    } else {
      results = {rewrite(*node, replacements(node->operands))};
    }
    for (int index = 0; index < std::ssize(results); ++index) replacements_.emplace(Value{node, index}, results[index]);
  }
}

const Value& Rewriter::replacement(const Value& value) const {
  const auto found = replacements_.find(value);
  TX_ASSERT(found != replacements_.end(), name_of(value.op()), " is used before its definition");
  return found->second;
}

Values Rewriter::replacements(const Values& values) const {
  Values replaced;
  replaced.reserve(values.size());
  for (const Value& value : values) replaced.push_back(replacement(value));
  return replaced;
}

Values Rewriter::initial_carries(const Node& loop) const {
  return replacements({loop.operands.begin(), loop.operands.begin() + std::ssize(loop.arguments)});
}

void Rewriter::bind_arguments(const Node& node, const Values& values) {
  for (size_t k = 0; k < node.arguments.size(); ++k) replacements_[node.arguments[k]] = values[k];
}

Values Rewriter::arguments_like(const Values& values) {
  Values arguments;
  for (const Value& value : values) arguments.push_back(builder_.argument(value.type(), builder_.depth()));
  return arguments;
}

}  // namespace tx
