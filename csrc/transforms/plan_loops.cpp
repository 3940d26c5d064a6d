#include "transforms/plan_loops.h"

#include <cmath>
#include <limits>

#include "ir/cost_model.h"

namespace tx {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// The elements that a node computes or moves.
double work_of(const Node& node) {
  const bool is_update = kind_of(node.op) == OpKind::Update;
  return static_cast<double>((is_update ? node.operands[1] : node.operands[0]).type().usual_elements());
}

// A loop whose steps are to be lanes, and what differs between them.
struct Lanes {
  const Node& loop;
  int counter, count;
  std::unordered_set<const Node*> varying;
  double instructions = 0;  // in its code
  bool has_sequential_loop = false;
  bool is_masked = false;  // inside a loop whose bounds differ between them
};

class LoopPlanner {
 public:
  explicit LoopPlanner(const Target& target) : target_(target) {}

  LoopPlans run(const Computation& computation) {
    for_each_node(computation.body, [&](const NodePtr& node) {
      const auto counted = CountedLoop::of(*node);
      if (!counted || counted->flag.node || node->regions[0].has_effects()) return;
      integers_.enter(*counted);
      (by_counter_[counted->counter] = &plans_[node.get()])->counted = *counted;
    });
    for_each_node(computation.body, [&](const NodePtr& node) {
      if (plans_.contains(node.get())) analyse(*node, plans_.at(node.get()));
    });
    if (std::ranges::none_of(dependences_, [](const auto& x) { return x.second.is_independent || x.second.skewed; })) {
      return std::move(plans_);
    }
    cycles_of(computation.body, nullptr);
    keep_outermost_lanes(computation.body, false);
    return std::move(plans_);
  }

 private:
  int counter_of(const LoopPlan& plan) { return integers_.of(plan.counted.counter).terms.begin()->first; }

  void analyse(const Node& loop, LoopPlan& plan) {
    count_steps(loop, plan);
    const Dependences& found = dependences_[&loop] = find_dependences(loop, plan.counted, integers_);
    plan.is_independent = found.is_independent;
    if (found.is_independent && !found.pivot && loop.depth > 0) find_row_accesses(loop, plan);
    if (!found.pivot) return;
    plan.pivot = {found.pivot->constant};
    for (const auto& [unknown, factor] : found.pivot->terms) {
      plan.pivot->terms.emplace_back(integers_.value_of(unknown), factor);
    }
  }

  void find_row_accesses(const Node& loop, LoopPlan& plan) {
    bool is_by_rows = true;
    for_each_node(loop.regions[1], [&](const NodePtr& node) {
      for (size_t k = 0; node->regions.empty() && k < node->operands.size(); ++k) {
        const Value& tensor = node->operands[k];
        if (tensor.node->depth == 0 || cost::is_small(tensor.type())) continue;
        const bool is_write = node->op != Op::DynamicSlice;
        is_by_rows &= k == 0 && contains(in_bounds_of(*node), 0) &&
                      (is_write ? node->operands[1].type() : node->type()).shape[0] == 1;
        if (!is_by_rows) return;
        const Affine offset = integers_.of(starts_of(*node)[0]) - integers_.of(plan.counted.counter);
        is_by_rows = offset.terms.empty();
        plan.row_accesses.push_back({tensor, offset.constant, is_write});
      }
    });
    if (!is_by_rows) plan.row_accesses.clear();
  }

  // The bounds are usually parameters, but the tensors that the counter indexes tell how long the loop can be.
  void count_steps(const Node& loop, LoopPlan& plan) {
    const int counter = counter_of(plan);
    const auto lessen = [](int64_t& least, int64_t steps) { least = least ? std::min(least, steps) : steps; };
    const Affine count = integers_.of(plan.counted.end) - integers_.of(plan.counted.begin);
    if (count.terms.empty()) plan.usual_steps = plan.most_steps = std::max<int64_t>(count.constant, 1);
    for_each_node(loop.regions[1], [&](const NodePtr& node) {
      for (const int64_t dim : in_bounds_of(*node)) {
        const Affine& start = integers_.of(starts_of(*node)[dim]);
        if (!start.factor_of(counter)) continue;
        const Size& extent = node->operands[0].shape()[dim];
        const int64_t steps = std::abs(extent.usual() / start.factor_of(counter)) + 1;
        lessen(plan.usual_steps, steps);
        const auto is_fixed = [&](const auto& term) {
          return term.first == counter || integers_.value_of(term.first).node->depth <= loop.depth;
        };
        if (!extent.is_symbolic() && node->depth == loop.depth + 1 && std::ranges::all_of(start.terms, is_fixed))
          lessen(plan.most_steps, steps);
      }
    });
    if (!plan.usual_steps) plan.usual_steps = cost::kAssumedSteps;
    const Value& end = plan.counted.end;
    for (const auto& [unknown, factor] : (end.op() == Op::Max ? integers_.of(end.operand(0)) : count).terms) {
      const auto outer = by_counter_.find(integers_.value_of(unknown));
      if (outer != by_counter_.end()) outer->second->is_uneven = true;
    }
    // A triangle is half of its square.
    if (end.node->depth > 0 || plan.counted.begin.node->depth > 0) plan.usual_steps = (plan.usual_steps + 1) / 2;
  }

  // Of the longest chain from a carry to the next step's.
  static double latency_of(const Node& loop) {
    std::unordered_map<const Node*, double> ready;
    for (const Value& argument : loop.arguments) ready[argument.node.get()] = 0;
    if (const auto counted = CountedLoop::of(loop)) ready.erase(counted->counter.node.get());
    double longest = 0;
    for (const NodePtr& node : loop.regions[1].nodes) {
      double start = -kNever;
      for (const Value& operand : node->operands) {
        if (const auto found = ready.find(operand.node.get()); found != ready.end())
          start = std::max(start, found->second);
      }
      if (start < 0) continue;
      const double own = is_elementwise(node->op) ? cost::latency_of(node->op, node->type().dtype) : 0;
      longest = std::max(longest, ready[node.get()] = start + own);
    }
    return longest;
  }

  // For one run of the region. With `lanes`, for all of them at once.
  double cycles_of(const Region& region, Lanes* lanes) {
    double cycles = 0;
    for (const NodePtr& node : region.nodes) {
      const auto varies = [&](const Value& operand) { return lanes->varying.contains(operand.node.get()); };
      if (lanes && (!node->regions.empty() || std::ranges::any_of(node->operands, varies))) {
        lanes->varying.insert(node.get());
      }
      if (node->op == Op::While) {
        cycles += lanes ? cycles_inside(*node, *lanes) : choose_lanes(*node);
      } else if (node->op == Op::Cond) {
        const double both = cycles_of(node->regions[0], lanes) + cycles_of(node->regions[1], lanes);
        cycles += 1 + (lanes && varies(node->operands[0]) ? both : both / 2);
      } else if (!node->operands.empty()) {
        cycles += lanes ? cycles_in_lanes(*node, *lanes) : cycles_alone(*node);
      }
    }
    return cycles;
  }

  double steps_of(const Node& loop) const {
    return static_cast<double>(plans_.contains(&loop) ? plans_.at(&loop).usual_steps : cost::kAssumedSteps);
  }

  // The instructions for each element or vector. A read is counted where its part is chosen.
  static int instructions_of(const Node& node) {
    if (node.op == Op::Check) return 1;
    return kind_of(node.op) == OpKind::View && node.op != Op::DynamicSlice ? 0
           : is_elementwise(node.op) ? cost::instructions_of(node.op, node.type().dtype)
                                     : 1;
  }

  static double elements_of(const Node& node) {
    const bool is_part = node.op == Op::DynamicSlice || node.op == Op::Gather;
    return is_part ? static_cast<double>(node.type().usual_elements()) : work_of(node);
  }

  double cycles_alone(const Node& node) const {
    const double elements = elements_of(node), each = 1.0 * instructions_of(node) / cost::kInstructionsPerCycle;
    if (elements == 1) return each / 2;
    if (!starts_of(node).empty()) {
      const Type& part = node.op == Op::DynamicSlice ? node.type() : node.operands[1].type();
      if (part.shape.back() == 1) return elements * cost::kStridedCycles;
    }
    if (node.op == Op::Gather || node.op == Op::Scatter) return elements * cost::kStridedCycles;
    const double vectors =
        std::ceil(elements * std::max(size_of(node.operands.back().dtype()), 4) / target_.vector_bytes);
    return vectors * each + (node.op == Op::Reduce ? cost::kCallCycles + 3 * cost::kLatency : 0);
  }

  double cycles_in_lanes(const Node& node, Lanes& lanes) {
    const OpKind kind = kind_of(node.op);
    const bool needs_runtime =
        kind == OpKind::Stored && node.op != Op::Concat && node.op != Op::Copy && node.op != Op::Cumulative;
    const double elements = elements_of(node), instructions = instructions_of(node);
    if (needs_runtime || node.op == Op::Pull || node.op == Op::FromRaw) return kNever;
    if (instructions && elements > cost::kLaneWork) return kNever;
    lanes.instructions += instructions * std::min<double>(elements, cost::kStraightVectors);
    double each = instructions / cost::kInstructionsPerCycle;
    if (!lanes.varying.contains(&node)) return elements * each / 2;
    if (!starts_of(node).empty()) {
      each = cycles_of_access(node, lanes);
    } else if (node.op == Op::Gather || node.op == Op::Scatter) {
      each = cost::kGatheredCycles * lanes.count;
    } else if (node.op == Op::Window && is_divergent(std::span(node.operands).subspan(2), lanes)) {
      // Its kernel runs under a mask, and from another place in each lane.
      return static_cast<double>(node.type().usual_elements()) * cost::kGatheredCycles * lanes.count / 2;
    } else if (is_elementwise(node.op) && cost::is_per_lane(node.op, node.type().dtype)) {
      each *= lanes.count;
    }
    return elements * each;
  }

  static bool is_divergent(std::span<const Value> values, const Lanes& lanes) {
    return std::ranges::any_of(values, [&](const Value& value) { return lanes.varying.contains(value.node.get()); });
  }

  double cycles_of_access(const Node& node, const Lanes& lanes) {
    const Sizes strides = dense_strides(node.operands[0].shape());
    double stride = 0;
    for (int64_t dim = 0; dim < std::ssize(strides); ++dim) {
      for (const auto& [unknown, factor] : integers_.of(starts_of(node)[dim]).terms) {
        if (!lanes.varying.contains(integers_.value_of(unknown).node.get())) continue;
        const auto slope = slopes_.find(unknown);
        if (slope == slopes_.end() || !contains(in_bounds_of(node), dim)) return cost::kGatheredCycles * lanes.count;
        stride += static_cast<double>(factor) * static_cast<double>(slope->second * strides[dim].usual());
      }
    }
    return std::abs(stride) <= 1 ? 1 : (lanes.is_masked ? cost::kGatheredCycles : cost::kStridedCycles) * lanes.count;
  }

  double cycles_inside(const Node& loop, Lanes& lanes) {
    const auto plan = plans_.find(&loop);
    for (const Value& argument : loop.arguments) {
      // The lanes cannot exchange buffers each at its own step.
      const Value& next = loop.regions[1].results[&argument - loop.arguments.data()];
      const bool is_updated = kind_of(next.op()) == OpKind::Update || kind_of(next.op()) == OpKind::Control;
      if (!cost::is_small(argument.type()) && !is_updated) return kNever;
      const bool is_counter = plan != plans_.end() && argument == plan->second.counted.counter;
      if (cost::is_small(argument.type()) && !is_counter) lanes.varying.insert(argument.node.get());
    }
    const bool was_masked = lanes.is_masked;
    double waste = 2;  // by lanes that wait for the others
    if (plan != plans_.end()) {
      const CountedLoop& counted = plan->second.counted;
      const Dependences& outer = dependences_.at(&lanes.loop);
      const int skew = outer.skewed == &loop ? outer.skew : 0;
      if (skew || is_divergent({&counted.begin, 1}, lanes)) lanes.varying.insert(counted.counter.node.get());
      if (skew) slopes_[counter_of(plan->second)] = -skew;
      const bool is_uniform = !is_divergent(Values{counted.begin, counted.end}, lanes);
      lanes.is_masked |= !is_uniform;
      waste = (is_uniform ? 1 : 1.5) + skew * lanes.count / steps_of(loop);
    }
    lanes.has_sequential_loop |= plan == plans_.end() || !plan->second.is_independent;
    const double step = cycles_of(loop.regions[0], &lanes) + cycles_of(loop.regions[1], &lanes);
    lanes.is_masked = was_masked;
    return waste * steps_of(loop) * std::max(step, latency_of(loop) / cost::kChains);
  }

  int lanes_for(const Node& loop) const {
    int widest = 4;
    for_each_node(loop.regions[1], [&](const NodePtr& node) {
      const bool holds_data = !starts_of(*node).empty() || (is_elementwise(node->op) && is_float(node->type().dtype));
      if (holds_data) widest = std::max(widest, size_of(node->type().dtype));
    });
    return target_.vector_bytes / widest;
  }

  // A small tensor is copied into and out of each loop and branch that it passes through.
  static bool is_kept_in_place(const Node& loop, size_t carry) {
    const Value* version = &loop.regions[1].results[carry];
    while (kind_of(version->op()) == OpKind::Update) version = &version->operand(0);
    return version->op() == Op::Argument || !cost::is_small(version->type());
  }

  // Returns the cycles of the whole loop, the better way.
  double choose_lanes(const Node& loop) {
    const double steps = steps_of(loop),
                 step = cycles_of(loop.regions[0], nullptr) + cycles_of(loop.regions[1], nullptr);
    const auto found = plans_.find(&loop);
    const double alone =
        steps * std::max(step, found != plans_.end() && found->second.is_independent ? 0 : latency_of(loop));
    if (found == plans_.end() || !(found->second.is_independent || dependences_.at(&loop).skewed)) return alone;

    LoopPlan& plan = found->second;
    if (!std::ranges::all_of(count_up(std::ssize(loop.arguments)), [&](int64_t k) {
          return loop.arguments[k] == plan.counted.counter || is_kept_in_place(loop, k);
        }))
      return alone;
    Lanes lanes{loop, counter_of(plan), lanes_for(loop), {plan.counted.counter.node.get()}};
    slopes_ = {{lanes.counter, 1}};
    const double together = (steps / lanes.count + 0.5) * cycles_of(loop.regions[1], &lanes);
    if (lanes.count < 2 || together >= alone || lanes.instructions > cost::kLaneWork) return alone;
    plan.lanes = lanes.count;
    // A short step waits for its own results, unless other vectors fill the time.
    while (lanes.has_sequential_loop && plan.copies < (plan.is_independent ? cost::kChains : 2) &&
           2 * plan.copies * lanes.instructions <= cost::kStraightInstructions &&
           4 * plan.copies * plan.lanes <= steps) {
      plan.copies *= 2;
    }
    return together;
  }

  void keep_outermost_lanes(const Region& region, bool is_in_lanes) {
    for (const NodePtr& node : region.nodes) {
      const auto plan = plans_.find(node.get());
      if (plan != plans_.end() && is_in_lanes) plan->second.lanes = plan->second.copies = 1;
      const bool has_lanes = plan != plans_.end() && plan->second.lanes > 1;
      if (const Dependences* found = has_lanes ? &dependences_.at(node.get()) : nullptr; found && found->skewed) {
        plans_.at(found->skewed).skew = found->skew;
      }
      for (const Region& inner : node->regions) keep_outermost_lanes(inner, is_in_lanes || has_lanes);
    }
  }

  const Target target_;
  Integers integers_;
  LoopPlans plans_;
  ValueMap<LoopPlan*> by_counter_;
  std::unordered_map<const Node*, Dependences> dependences_;
  std::map<int, int64_t> slopes_;  // of the counters, from one lane to the next
};

}  // namespace

LoopPlans plan_loops(const Computation& computation, const Target& target) {
  return LoopPlanner(target).run(computation);
}

}  // namespace tx
