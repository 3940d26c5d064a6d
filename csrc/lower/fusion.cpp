#include "lower/fusion.h"

#include <algorithm>
#include <map>
#include <span>

#include "ir/cost_model.h"
#include "lower/evaluator.h"

namespace tx::loop {
namespace {

constexpr int kAligned = 0;

// A step while it is being filled.
struct Group {
  Step* step;
  Group* parent;  // the loop or cond around it
  int fused_nodes = 0;
  bool is_costly = false;
};

// One way in which a group reads a value. Equal paths give equal indices.
struct Use {
  Group* group;
  int path;
  bool is_repeated;  // each element is read many times
  bool operator==(const Use&) const = default;
};

// When the memory that a value is computed from is overwritten, and how large that memory is.
struct Deadline {
  uint64_t stamp = UINT64_MAX;
  int64_t elements = 0;
  bool is_mirrored = false;  // each element is computed from just the one that an update then replaces by it
};

bool mirrors(const Node& view, const Node& update) {
  return is_same_part(view, update) && view.operands[0] == update.operands[0];
}

// As `roll` gives. Its readers choose between the parts, which costs less than copying them.
bool is_rejoined(const Node& node) {
  return node.op == Op::Concat && node.operands.size() <= 3 && !cost::is_small(node.type()) &&
         std::ranges::all_of(node.operands, [](const Value& part) { return part.op() == Op::Slice; });
}

bool can_be_fused(const Node& node) {
  const OpKind kind = kind_of(node.op);
  return kind == OpKind::Generator || kind == OpKind::View || kind == OpKind::Cheap || kind == OpKind::Costly ||
         kind == OpKind::Reduction || is_rejoined(node);
}

bool keeps_indices(const Node& node) {
  return is_elementwise(node.op) || (node.op == Op::Reshape && without_unit_dims(node.type().shape) ==
                                                                   without_unit_dims(node.operands[0].shape()));
}

class Fuser {
 public:
  Fuser(const Computation& computation, const LoopPlans& plans) : limits_(computation), plans_(plans) {}

  Fusion run(const Computation& computation) {
    for_each_node(computation.body, [&](const NodePtr& node) { note_overwrites(*node); });
    for_each_node(computation.body, [&](const NodePtr& node) { note_cost_and_deadline(*node); });
    visit(computation.body, {}, nullptr);
    return std::move(fusion_);
  }

 private:
  void note_overwrites(const Node& node) {
    const size_t count = kind_of(node.op) == OpKind::Update ? 1 : node.arguments.size();
    for (Value target : std::span(node.operands).first(count)) {
      for (; !cost::is_small(target.type()); target = target.operand(0)) {
        overwritten_by_[target].push_back(&node);
        if (target.op() != Op::Reshape) break;
      }
    }
  }

  void note_cost_and_deadline(const Node& node) {
    if (!can_be_fused(node)) return;
    const OpKind kind = kind_of(node.op);
    int cost = kind == OpKind::Costly ? cost::kCostlyInstructions
                                      : (kind == OpKind::Cheap && node.op != Op::Pad) + 2 * is_rejoined(node);
    Deadline earliest;
    const auto consider = [&](Deadline deadline) {
      if (deadline.stamp == earliest.stamp) earliest.is_mirrored &= deadline.is_mirrored;
      if (deadline.stamp > node.stamp && deadline.stamp < earliest.stamp) earliest = deadline;
    };
    for (const Value& operand : node.operands) {
      cost += costs_[operand.node.get()];
      consider(deadlines_[operand.node.get()]);
      earliest.is_mirrored &= keeps_indices(node);
      const auto found = overwritten_by_.find(operand);
      if (found == overwritten_by_.end()) continue;
      for (const Node* writer : found->second)
        consider({writer->stamp, operand.type().usual_elements(), mirrors(node, *writer)});
      if (earliest.is_mirrored && kind == OpKind::View) break;
    }
    // What lies beneath a broadcast is stored, and so is a reduction that has several readers.
    costs_[&node] =
        node.op == Op::Broadcast || kind == OpKind::Reduction ? 0 : std::min(cost, cost::kCostlyInstructions);
    deadlines_[&node] = earliest;
  }

  // Readers come before what they read, so a node's uses are complete when it is reached.
  void visit(const Region& region, const Values& arguments, Group* parent) {
    for (const Value& result : region.results) {
      stored_.insert(result.node.get());
      note_outer_read(parent, result);
    }
    for (auto node = region.nodes.rbegin(); node != region.nodes.rend(); ++node) {
      if (kind_of((*node)->op) == OpKind::Leaf) {
        note_reads({*node});
      } else if (should_fuse(*node)) {
        fuse_into_readers(*node);
      } else {
        start_step(*node, parent);
      }
    }
    for (const Value& argument : arguments) note_reads(argument);
  }

  bool should_fuse(const NodePtr& pointer) {
    const Node& node = *pointer;
    if (!can_be_fused(node) || stored_.contains(&node)) return false;
    if (node.op == Op::Reshape && !only_splits(node.operands[0].shape(), node.type().shape)) return false;
    const std::vector<Use>& uses = uses_[{pointer}];
    if (uses.empty()) return true;
    if (std::ranges::any_of(uses, [&](const Use& use) { return would_delay_overwrite(node, use); })) return false;
    const OpKind kind = kind_of(node.op);
    if (kind == OpKind::Generator) return true;
    if (std::ranges::any_of(uses, [](const Use& use) { return use.group->fused_nodes > cost::kMostFusedNodes; })) {
      return kind == OpKind::View && kind_of(node.operands[0].op()) != OpKind::View;
    }
    // One element that a loop reads at every step is better kept in a register.
    const bool is_element =
        node.type().elements() == 1 && !node.operands.empty() && node.operands[0].type().usual_elements() > 1;
    if (kind == OpKind::View && !is_element) return true;
    if (kind == OpKind::View)
      return std::ranges::all_of(uses, [&](const Use& use) { return use.group->step->node->depth == node.depth; });
    for (const Use& use : uses) {
      if (use.is_repeated || use.group->step->node->depth != node.depth) return false;
    }
    if (kind == OpKind::Reduction) return uses.size() == 1 && can_be_epilogue(node, uses[0]);
    return uses.size() == 1 || costs_[&node] * std::ssize(uses) <= cost::kRecomputedInstructions;
  }

  // Reading a row of a tensor after the tensor's update would force the update to copy all of it.
  bool would_delay_overwrite(const Node& node, const Use& use) {
    const Deadline deadline = deadlines_[&node];
    const Group* reader = use.group;
    if (deadline.is_mirrored && reader->step->node->stamp == deadline.stamp && is_written(use)) return false;
    while (reader->step->node->depth > node.depth) reader = reader->parent;
    const bool is_smaller = node.type().usual_elements() < deadline.elements || !limits_.of(node).empty();
    return reader->step->node->stamp >= deadline.stamp && is_smaller;
  }

  // Whether an update reads it at the index of its new contents.
  bool is_written(const Use& use) const {
    const auto path = paths_.find({kAligned, use.group->step->node});
    return !use.is_repeated && path != paths_.end() && path->second == use.path;
  }

  // A sum along rows yields scalars. Costly work on those is better done afterwards, in vectors.
  static bool can_be_epilogue(const Node& reduction, const Use& use) {
    const bool along_rows = contains(reduction.as<attr::Reduce>().dims, reduction.operands[0].type().rank() - 1);
    return use.path == kAligned && !use.group->step->reduction &&
           !(along_rows && use.group->is_costly && reduction.type().usual_elements() > 1);
  }

  void fuse_into_readers(const NodePtr& node) {
    for (const Use& use : take_uses({node})) {
      ++use.group->fused_nodes;
      pass_to_operands(*node, use, 0);
    }
  }

  void start_step(const NodePtr& pointer, Group* parent) {
    const Node& node = *pointer;
    for (const Value& result : results_of(pointer)) note_reads(result);
    Step& step = fusion_[&node];
    step.node = &node;
    Group* group = groups_.emplace_back(std::make_unique<Group>(Group{&step, parent})).get();
    const Use whole{group, next_path_++, true};
    step.limits = node.op == Op::UpdateWindow ? lengths_of(node) : limits_.of(node);
    require_limits(step.limits, group);

    switch (kind_of(node.op)) {
      case OpKind::Control:
        for (size_t k = 0; k < (node.op == Op::While ? node.arguments.size() : 1); ++k) {
          require_stored(node.operands[k], whole, /*is_listed=*/false);
        }
        if (const auto plan = plans_.find(&node); plan != plans_.end()) {
          if (const Value& end = plan->second.counted.end; end.op() != Op::Constant) require_stored(end, whole);
          if (const auto& pivot = plan->second.pivot) {
            for (const auto& [value, factor] : pivot->terms) require_stored(value, whole);
          }
          return visit(node.regions[1], node.arguments, group);
        }
        for (const Region& inner : node.regions) visit(inner, node.arguments, group);
        return;
      case OpKind::Effect:
        for (const Value& operand : node.operands) require_stored(operand, whole);
        return;
      case OpKind::Update:
        require_stored(node.operands[0], whole, /*is_listed=*/false);
        return pass_to_operands(node, {group, kAligned, false}, 1);
      default: break;
    }
    if (node.op == Op::Dot) {
      for (const Value& operand : node.operands) require_stored(beneath_transpose(operand), whole);
    } else if (node.op == Op::Reshape || node.op == Op::Order || node.op == Op::Aten) {
      for (const Value& operand : node.operands) require_stored(operand, whole);
    } else {
      pass_to_operands(node, {group, kAligned, false}, 0);
    }
  }

  void require_stored(const Value& value, const Use& use, bool is_listed = true) {
    stored_.insert(value.node.get());
    if (is_listed) uses_[value].push_back(use);
    note_outer_read(use.group->parent, value);
  }

  void require_limits(const Limits& limits, Group* group) {
    for (const Value& limit : limits) {
      if (limit.node) require_stored(limit, {group, next_path_++, true});
    }
  }

  void pass_to_operands(const Node& node, Use use, size_t first) {
    use.group->is_costly |= kind_of(node.op) == OpKind::Costly;
    if (node.op == Op::Reduce) {
      use.group->step->reduction = &node;
      use.group->step->term_limits = limits_.of_terms(node);
      require_limits(use.group->step->term_limits, use.group);
    }
    const bool is_in_place =
        kind_of(node.op) == OpKind::View && is_written(use) && mirrors(node, *use.group->step->node);
    if (!keeps_indices(node)) use.path = paths_.emplace(std::pair{use.path, &node}, next_path_++).first->second;
    for (size_t k = first; k < node.operands.size(); ++k) {
      Use operand_use = use;
      if (is_in_place && k == 0) operand_use.path = kAligned;
      operand_use.is_repeated |= reads_repeatedly(node, k);
      std::vector<Use>& uses = uses_[node.operands[k]];
      // Among many uses a duplicate changes no decision, and looking for it would take quadratic time.
      if (uses.size() > 2 * cost::kRecomputedInstructions || std::ranges::find(uses, operand_use) == uses.end()) {
        uses.push_back(operand_use);
      }
    }
  }

  static bool reads_repeatedly(const Node& node, size_t position) {
    const Size elements = node.operands[position].type().elements();
    switch (node.op) {
      case Op::Gather: return position == 0 || elements != node.type().elements();
      case Op::Broadcast: return elements != node.type().elements();
      case Op::Scatter: return elements != node.operands[1].type().elements();
      case Op::UpdateWindow:
      case Op::UpdateSlice: return position > 1;
      case Op::Window:
      case Op::DynamicSlice:
      case Op::Pad: return position > 0;
      // The runtime reads their operand, so it must be in memory.
      case Op::Raw:
      case Op::Pull:
      case Op::StreamLayout: return true;
      default: return false;
    }
  }

  std::vector<Use> take_uses(const Value& value) {
    auto entry = uses_.extract(value);
    return entry ? std::move(entry.mapped()) : std::vector<Use>{};
  }

  void note_reads(const Value& value) {
    for (const Use& use : take_uses(value)) {
      use.group->step->reads.push_back({value, use.path == kAligned});
      note_outer_read(use.group->parent, value);
    }
  }

  static void note_outer_read(Group* owner, const Value& value) {
    for (; owner && owner->step->node->depth >= value.node->depth; owner = owner->parent) {
      owner->step->reads.push_back({value, false});
    }
  }

  const LimitAnalysis limits_;
  const LoopPlans& plans_;
  Fusion fusion_;
  std::vector<std::unique_ptr<Group>> groups_;
  ValueMap<std::vector<Use>> uses_;
  std::unordered_set<const Node*> stored_;
  ValueMap<std::vector<const Node*>> overwritten_by_;  // each branch may have its own
  std::unordered_map<const Node*, int> costs_;         // of computing one element again
  std::unordered_map<const Node*, Deadline> deadlines_;
  std::map<std::pair<int, const Node*>, int> paths_;
  int next_path_ = kAligned + 1;
};

}  // namespace

Fusion fuse(const Computation& computation, const LoopPlans& plans) {
  return Fuser(computation, plans).run(computation);
}

const Value& beneath_transpose(const Value& value) { return value.op() == Op::Transpose ? value.operand(0) : value; }

}  // namespace tx::loop
