#include "transforms/replay.h"

#include <algorithm>
#include <utility>

#include "ir/rewriter.h"

namespace tx::gradient {
namespace {

class Replayer : public Rewriter {
 public:
  Replayer(Builder& target, Effects effects) : target_(target), effects_(effects) { std::swap(builder_, target_); }
  ~Replayer() override { std::swap(builder_, target_); }

  Values run(const Region& region, const Substitutions& substitutions, const Substitutions& successors) {
    for (const Value& captured : region.captures) replacements_[captured] = captured;
    for (const auto& [old_value, new_value] : substitutions) replacements_[old_value] = new_value;
    find_needed(region);
    std::unordered_map<const Node*, NodePtr> later;
    for (const auto& [earlier, successor] : successors) later.emplace(earlier.node.get(), successor.node);

    for (const NodePtr& node : region.nodes) {
      const auto successor = later.find(node.get());
      if (successor == later.end() || !needed_.contains(node.get()) || !needed_.contains(successor->second.get())) {
        emit(node);
        continue;
      }
      emit_early(successor->second);
      for (const Value& result : results_of(node))
        replacements_[result] = replacement({successor->second, result.index});
    }
    return replacements(region.results);
  }

 private:
  void find_needed(const Region& region) {
    const auto need = [&](const Value& value) {
      if (value.op() == Op::Argument) replacements_.emplace(value, value);
      if (!replacements_.contains(value)) needed_.insert(value.node.get());
    };
    std::ranges::for_each(region.results, need);
    for (auto node = region.nodes.rbegin(); node != region.nodes.rend(); ++node) {
      const bool is_kept = effects_ == Effects::All || (effects_ == Effects::Outermost && (*node)->types.empty());
      if ((*node)->has_effects && is_kept) needed_.insert(node->get());
      if (needed_.contains(node->get())) std::ranges::for_each((*node)->operands, need);
    }
  }

  void emit(const NodePtr& node) {
    if (!needed_.erase(node.get())) return;
    if (node->op == Op::Data) {
      replacements_[{node}] = {node};
    } else {
      rewrite_nodes({.nodes = {node}});
    }
  }

  // All that a successor reads beyond what the earlier loop does is made from nothing.
  void emit_early(const NodePtr& node) {
    for (const Value& operand : node->operands) {
      if (!replacements_.contains(operand)) emit_early(operand.node);
    }
    emit(node);
  }

  bool drops_effects() const {
    return effects_ == Effects::None || (effects_ == Effects::Outermost && !enclosing_.empty());
  }

  Values rewrite_effect(const Node& node, Values operands) override {
    return node.types.empty() && drops_effects() ? Values() : Rewriter::rewrite_effect(node, std::move(operands));
  }

  Values rewrite_composite(const Node& node) override {
    if (!node.as<attr::Composite>().has_side_effect || !drops_effects()) return Rewriter::rewrite_composite(node);
    return inline_composite(node, node.regions[0]);
  }

  Builder& target_;
  const Effects effects_;
  std::unordered_set<const Node*> needed_;
};

}  // namespace

Values replay(Builder& builder, const Region& region, const Substitutions& substitutions,
              const Substitutions& successors, Effects effects) {
  return Replayer(builder, effects).run(region, substitutions, successors);
}

}  // namespace tx::gradient
