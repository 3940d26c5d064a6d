#include "transforms/lane_analysis.h"

#include "ir/cost_model.h"
#include "transforms/idle_lanes.h"
#include "transforms/integers.h"
#include "transforms/limits.h"

namespace tx {
namespace {

int64_t position_among_others(int64_t dim, const Ints& excluded) {
  int64_t found = 0;
  for (int64_t passed = 0; contains(excluded, found) || passed++ < dim;) ++found;
  return found;
}

// The elements for each of so many lanes.
int64_t share_of(const Type& type, const Size& lanes) {
  const std::optional<Size> exact = exact_quotient(type.elements(), lanes);
  return exact ? exact->usual() : type.usual_elements() / lanes.usual();
}

// Works back from the carries, and gives each value the dimension that its readers need.
class LaneFinder {
 public:
  // Each lane is to be split again, into `parts`.
  LaneFinder(const Node& loop, const Size& count, const Size& parts) : loop_(loop), parts_(parts), split_{count} {
    note_owners(loop);
    for (const Region& region : loop.regions) for_each_node(region, [&](const NodePtr& node) { note_owners(*node); });
  }

  std::optional<LaneSplit> run(const Value& seed, int64_t dim) {
    split_.any = find_any(loop_);
    seed_dim_ = dim;
    if (!need_control(loop_) || !need(seed, dim) || !settle()) return std::nullopt;
    for (const Value& argument : loop_.arguments) {
      if (!split_.dims.contains(argument) && !guess(argument)) return std::nullopt;
    }
    for (const Value& argument : loop_.arguments) {
      if (is_batched(argument)) keep_whole_if_updated(argument);
    }
    if (split_.whole.contains(seed) || !is_complete() || !fits_registers() ||
        (split_.any && !can_stop_lanes(loop_, split_)))
      return std::nullopt;
    return std::move(split_);
  }

 private:
  void note_owners(const Node& node) {
    for (const Value& argument : node.arguments) owners_[argument] = &node;
  }

  bool is_batched(const Value& value) const { return split_.dims.at(value) != kShared; }

  bool need(const Value& value, int64_t dim) {
    if (value.node->depth <= loop_.depth) return true;
    const auto [entry, is_new] = split_.dims.emplace(value, dim);
    if (is_new) pending_.push_back(value);
    return entry->second == dim;
  }

  // All lanes take one path, and so make the same checks.
  bool need_control(const Node& node) {
    if (node.op == Op::While && !need(node.regions[0].results[0], kShared)) return false;
    if (node.op == Op::Cond && !need(node.operands[0], kShared)) return false;
    if (node.op == Op::Check) {
      const bool is_each = holds_in_each(node.operands[0]);
      return std::ranges::all_of(
          node.operands, [&](const Value& operand) { return is_each ? need_each(operand) : need(operand, kShared); });
    }
    return node.op != Op::Call && std::ranges::all_of(node.regions, [&](const Region& region) {
             return std::ranges::all_of(region.nodes, [&](const NodePtr& inner) { return need_control(*inner); });
           });
  }

  bool reduces_lanes(const Value& value) const {
    return value.op() == Op::Reduce && value.node->depth > loop_.depth && value.shape().empty() &&
           value.operand(0).shape()[0] == split_.count;
  }

  // Whether the flag holds just if it does for each lane by itself.
  bool holds_in_each(const Value& flag) const {
    const auto is_extreme = [&](const Value& value, Op combiner) {
      return reduces_lanes(value) && value.as<attr::Reduce>().combiner == combiner;
    };
    const auto is_fixed = [&](size_t k) { return flag.operand(k).node->depth <= loop_.depth; };
    if (flag.op() == Op::And) return holds_in_each(flag.operand(0)) && holds_in_each(flag.operand(1));
    if (flag.op() != Op::Lt && flag.op() != Op::Le) return is_extreme(flag, Op::Min);
    return is_integer(flag.operand(0).dtype()) && ((is_fixed(0) && is_extreme(flag.operand(1), Op::Min)) ||
                                                   (is_fixed(1) && is_extreme(flag.operand(0), Op::Max)));
  }

  // For the scalars of such a check. Their dimension is 0, so that nothing else can read them.
  bool need_each(const Value& scalar) {
    if (!reduces_lanes(scalar) && !is_elementwise(scalar.op())) return need(scalar, kShared);
    if (scalar.node->depth <= loop_.depth) return true;
    const auto [entry, is_new] = split_.dims.emplace(scalar, 0);
    if (!is_new) return entry->second == 0;
    if (reduces_lanes(scalar)) return need(scalar.operand(0), 0);
    return std::ranges::all_of(scalar.node->operands, [&](const Value& operand) { return need_each(operand); });
  }

  bool settle() {
    while (!pending_.empty()) {
      const Value value = std::move(pending_.back());
      pending_.pop_back();
      if (!pass_on(value, split_.dims.at(value))) return false;
    }
    return true;
  }

  bool pass_on(const Value& value, int64_t dim) {
    const Node& node = *value.node;
    if (&node == split_.any) {
      const Shape& shape = node.operands[0].shape();
      if (seed_dim_ < std::ssize(shape) && shape[seed_dim_] == split_.count) return need(node.operands[0], seed_dim_);
      const auto found = std::ranges::find(shape, split_.count);
      return found != shape.end() && need(node.operands[0], found - shape.begin());
    }
    if (node.op == Op::While) return need(node.arguments[value.index], dim);
    if (node.op == Op::Cond)
      return need(node.regions[0].results[value.index], dim) && need(node.regions[1].results[value.index], dim);
    if (node.op == Op::Argument) {
      const Node& owner = *owners_.at(value);
      const size_t k = std::ranges::find(owner.arguments, value) - owner.arguments.begin();
      return need(owner.operands[k], dim) && need(owner.regions[1].results[k], dim);
    }
    for (size_t k = 0; k < node.operands.size(); ++k) {
      const std::optional<int64_t> own = lanes_of_operand(node, k, dim);
      if (!own || !need(node.operands[k], *own)) return false;
    }
    return dim == kShared || node.op != Op::Undefined;
  }

  // For a carry that no other reads.
  bool guess(const Value& argument) {
    for (int64_t dim = argument.type().rank() - 1; dim >= kShared; --dim) {
      if (dim != kShared && argument.shape()[dim] != split_.count) continue;
      const ValueMap<int64_t> before = split_.dims;
      if (need(argument, dim) && settle()) return true;
      split_.dims = before;
      pending_.clear();
    }
    return false;
  }

  // Registers cannot be indexed by a step.
  void keep_whole_if_updated(const Value& argument) {
    const size_t k = std::ranges::find(loop_.arguments, argument) - loop_.arguments.begin();
    Values versions = {loop_.regions[1].results[k]};
    bool is_indexed = share_of(argument.type(), split_.count * parts_) > cost::kLaneState;
    for (; versions.back().op() == Op::UpdateSlice; versions.push_back(Value(versions.back().operand(0)))) {
      for (const Value& start : starts_of(*versions.back().node)) is_indexed |= start.node->depth > loop_.depth;
    }
    if (is_indexed && versions.back() == argument) split_.whole.insert(versions.begin(), versions.end());
  }

  // Whether all that the loops and branches inside give has been given a dimension.
  bool is_complete() const {
    bool is_complete = true;
    for (const Region& region : loop_.regions) {
      for_each_node(region, [&](const NodePtr& node) {
        for (const Value& value : node->op == Op::Cond ? results_of(node) : node->arguments)
          is_complete &= split_.dims.contains(value);
      });
    }
    return is_complete;
  }

  bool fits_registers() const {
    int64_t state = 0, work = 0;
    for (const auto& [value, dim] : split_.dims) {
      if (split_.whole.contains(value) || (kind_of(value.op()) == OpKind::View && value.op() != Op::Broadcast))
        continue;
      (value.op() == Op::Argument ? state : work) +=
          share_of(value.type(), dim == kShared ? Size(1) : split_.count * parts_);
    }
    return state <= cost::kLaneState && work <= cost::kLaneWork && elements_read_apart() <= 2 * cost::kLaneState;
  }

  // What a lane reads in each step from outside the loop, where the next lane's elements are not the next in memory.
  int64_t elements_read_apart() const {
    int64_t count = 0;
    for (const auto& [value, dim] : split_.dims) {
      const Node& node = *value.node;
      for (size_t k = 0; dim != kShared && node.regions.empty() && k < node.operands.size(); ++k) {
        const Value& operand = node.operands[k];
        const int64_t own = lanes_of_operand(node, k, dim).value_or(kShared);
        if (operand.node->depth > loop_.depth || own == kShared || own == operand.type().rank() - 1) continue;
        const Type& read = node.op == Op::DynamicSlice || node.op == Op::Gather ? node.type()
                           : operand.op() == Op::Broadcast                      ? operand.operand(0).type()
                                                                                : operand.type();
        count += share_of(read, split_.count * parts_);
      }
    }
    return count;
  }

  const Node& loop_;
  const Size parts_;
  int64_t seed_dim_ = 0;
  LaneSplit split_;
  ValueMap<const Node*> owners_;  // of the arguments
  Values pending_;
};

}  // namespace

std::optional<int64_t> lanes_of_operand(const Node& node, size_t position, int64_t dim) {
  if (dim == kShared || is_elementwise(node.op)) return dim;
  const Shape &shape = node.type().shape, &source = node.operands[position].shape();
  const auto only_if = [](bool holds, int64_t found) { return holds ? std::optional(found) : std::nullopt; };
  switch (node.op) {
    case Op::Broadcast: {
      const auto found = std::ranges::find(node.as<attr::Broadcast>().dims, dim);
      return found == node.as<attr::Broadcast>().dims.end() ? kShared : found - node.as<attr::Broadcast>().dims.begin();
    }
    case Op::Reshape: return only_if(same_dim(shape, dim, source) >= 0, same_dim(shape, dim, source));
    case Op::Transpose: return node.as<attr::Transpose>().dims[dim];
    case Op::Reduce: return position_among_others(dim, node.as<attr::Reduce>().dims);
    case Op::Copy: return dim;
    case Op::Reverse: return only_if(!contains(node.as<attr::Reverse>().dims, dim), dim);
    case Op::Cumulative: return only_if(node.as<attr::Cumulative>().dim != dim, dim);
    case Op::Concat: return only_if(node.as<attr::Concat>().dim != dim, dim);
    case Op::Slice:
    case Op::Pad:
    case Op::DynamicSlice:
    case Op::UpdateSlice: return source.empty() ? kShared : only_if(source[dim] == shape[dim], dim);
    case Op::Gather: {
      const int64_t indexed = node.operands[1].type().rank();
      if (dim < indexed) return position == 0 ? kShared : dim;
      return position == 0 ? position_among_others(dim - indexed, node.as<attr::Gather>().dims) : kShared;
    }
    default: return std::nullopt;
  }
}

std::optional<LaneSplit> find_lanes(const Node& loop, int64_t least_count) {
  // So many carries do not fit the registers, and each that is guessed costs a copy of all that is known.
  if (std::ssize(loop.arguments) > 4 * cost::kLaneState) return std::nullopt;
  // Each attempt takes time linear in the body.
  int attempts = 8;
  for (const Value& argument : loop.arguments) {
    const Shape& shape = argument.shape();
    const auto try_dim = [&](int64_t dim, const Size& parts) {
      const bool may_fit = shape[dim].usual() > 1 && product(shape) != 0 &&
                           share_of(argument.type(), shape[dim] * parts) <= cost::kLaneState;
      return may_fit && attempts-- > 0 ? LaneFinder(loop, shape[dim], parts).run(argument, dim) : std::nullopt;
    };
    for (int64_t dim = std::ssize(shape) - 1; dim >= 0; --dim) {
      if (shape[dim].usual() < least_count) continue;
      // A grid is split along its rows first.
      for (int64_t outer = 0; outer < dim; ++outer) {
        if (shape[outer].usual() < least_count) continue;
        if (auto split = try_dim(dim, shape[outer]) ? try_dim(outer, shape[dim]) : std::nullopt) return split;
      }
      if (auto split = try_dim(dim, 1)) return split;
    }
  }
  return std::nullopt;
}

}  // namespace tx
