#include "ir/cut.h"

#include <algorithm>

#include "ir/rewriter.h"

namespace tx {
namespace {

class Substituter : public Rewriter {
 public:
  Values run(const Values& values, const std::vector<std::pair<Value, Value>>& substitutions) {
    const Region region = collect_region(values, {}, 0);
    for (const NodePtr& node : region.nodes) {
      if (node->op == Op::Data) replacements_[{node}] = {node};
    }
    for (const auto& [old_value, new_value] : substitutions) replacements_[old_value] = new_value;
    for (const NodePtr& node : region.nodes) {
      rewrite_nodes({.nodes = {node}});
      // A node without results is named by a value all the same, so that an effect can be followed.
      if (node->types.empty()) replacements_[{node}] = {builder_.take_effects().back()};
    }
    return replacements(values);
  }
};

}  // namespace

Values substitute(const Values& values, const std::vector<std::pair<Value, Value>>& substitutions) {
  return Substituter().run(values, substitutions);
}

std::vector<bool> depend_on(const Values& values, const Values& sources) {
  std::unordered_set<const Node*> reached;
  for (const Value& source : sources) reached.insert(source.node.get());
  const auto is_reached = [&](const Value& value) { return reached.contains(value.node.get()); };
  for (const NodePtr& node : collect_region(values, {}, 0).nodes) {
    if (std::ranges::any_of(node->operands, is_reached)) reached.insert(node.get());
  }
  std::vector<bool> answers;
  for (const Value& value : values) answers.push_back(is_reached(value));
  return answers;
}

Values larger_than(const Values& values, int64_t bytes) {
  return matching_nodes(values, [&](const Node& node) {
    return node.op != Op::Data &&
           std::ranges::any_of(node.types, [&](const Type& type) { return type.usual_bytes() > bytes; });
  });
}

}  // namespace tx
