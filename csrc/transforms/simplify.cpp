#include <algorithm>

#include "ir/cost_model.h"
#include "ir/rewriter.h"
#include "ir/structure.h"
#include "ir/type_rules.h"
#include "transforms/integers.h"
#include "transforms/passes.h"

namespace tx {
namespace {

bool equals(const Value& value, double number) {
  return !is_opaque(value.dtype()) && uniform_constant(value) == bits_of(number, value.dtype());
}

bool is_splat(const Value& value) { return value.op() == Op::Broadcast && value.operand(0).shape().empty(); }

template <class List>
List pick(const List& values, const Ints& positions) {
  List picked;
  for (const int64_t position : positions) picked.push_back(values[position]);
  return picked;
}

class Simplifier : public Rewriter {
 public:
  explicit Simplifier(const Computation& computation) : uses_(count_uses(computation.body)) {}

 private:
  Value rewrite(const Node& node, Values operands) override {
    return make(node.op, std::move(operands), node.attributes);
  }

  Values rewrite_effect(const Node& node, Values operands) override {
    // A check that has passed once in this scope passes again.
    if (node.op == Op::Check && (equals(operands[0], 1) || !known_[key_of(Op::Check, {operands[0]}, {})].empty())) {
      return {};
    }
    if (node.op == Op::Check) remember(key_of(Op::Check, {operands[0]}, {}), operands[0]);
    return Rewriter::rewrite_effect(node, std::move(operands));
  }

  Values rewrite_loop(const Node& node) override {
    const Values& next = node.regions[1].results;
    Values initial, arguments, kept_next, results;
    std::vector<size_t> kept;
    const std::vector<bool> is_live = live_carries(node);
    for (size_t k = 0; k < next.size(); ++k) {
      results.push_back(replacement(node.operands[k]));
      if (next[k] == node.arguments[k] || !is_live[k]) {
        replacements_[node.arguments[k]] = results.back();
        continue;
      }
      kept.push_back(k);
      initial.push_back(results.back());
      arguments.push_back(replacements_[node.arguments[k]] = builder_.argument(node.types[k], builder_.depth()));
      kept_next.push_back(next[k]);
    }
    Region cond = rewrite_scope(node, node.regions[0], node.regions[0].results);
    Region body = rewrite_scope(node, node.regions[1], kept_next);
    const NodePtr loop = builder_.loop(initial, arguments, std::move(cond), std::move(body));
    for (int k = 0; k < std::ssize(kept); ++k) results[kept[k]] = {loop, k};
    return results;
  }

  Values rewrite_cond(const Node& node) override {
    const Value predicate = replacement(node.operands[0]);
    if (const auto known = uniform_constant(predicate)) {
      const Region& taken = node.regions[*known ? 0 : 1];
      rewrite_nodes(taken);
      return replacements(taken.results);
    }
    if (is_short(node.regions[0]) && is_short(node.regions[1])) return as_selects(node, predicate);
    Values results, kept[2];
    std::vector<size_t> positions;
    for (size_t k = 0; k < node.types.size(); ++k) {
      const Value &first = node.regions[0].results[k], &second = node.regions[1].results[k];
      // Nothing reads what stands for an unused result.
      results.push_back(first == second && first.node->depth <= node.depth ? replacement(first) : predicate);
      if (!is_used(node, k) || (first == second && first.node->depth <= node.depth)) continue;
      positions.push_back(k);
      kept[0].push_back(first);
      kept[1].push_back(second);
    }
    Region on_true = rewrite_scope(node, node.regions[0], kept[0]);
    Region on_false = rewrite_scope(node, node.regions[1], kept[1]);
    const NodePtr cond = builder_.cond(predicate, std::move(on_true), std::move(on_false));
    for (int k = 0; k < std::ssize(positions); ++k) results[positions[k]] = {cond, k};
    return results;
  }

  // Whether computing it anyway costs less than a branch. A read that is in bounds only here must stay here.
  bool is_short(const Region& branch) {
    const auto is_scalar = [](const Value& value) { return value.type().elements() == 1; };
    int instructions = 0;
    for (const NodePtr& node : branch.nodes) {
      if (node->has_effects || !node->regions.empty() || !is_scalar({node})) return false;
      const bool is_known =
          std::ranges::all_of(node->operands, [&](const Value& x) { return x.node->depth < branch.depth; }) &&
          !known_[key_of(node->op, replacements(node->operands), node->attributes)].empty();
      if (is_known || node->op == Op::Constant || node->op == Op::Size || node->op == Op::Reshape) continue;
      if (kind_of(node->op) != OpKind::Cheap || ++instructions > cost::kLatency) return false;
    }
    return std::ranges::all_of(branch.results, is_scalar);
  }

  Values as_selects(const Node& cond, const Value& predicate) {
    for (const Region& branch : cond.regions) rewrite_nodes(branch);
    Values results;
    for (size_t k = 0; k < cond.types.size(); ++k) {
      results.push_back(
          make(Op::Select, {splat(predicate, cond.types[k].shape), replacement(cond.regions[0].results[k]),
                            replacement(cond.regions[1].results[k])}));
    }
    return results;
  }

  bool is_used(const Node& node, size_t result) const {
    // A pointer that owns nothing is enough to look the result up.
    return uses_.contains({NodePtr(NodePtr(), &node), static_cast<int>(result)});
  }

  // Those that are used after the loop, by its condition or by an effect, and those that they are computed from.
  std::vector<bool> live_carries(const Node& loop) const {
    const Region &cond = loop.regions[0], &body = loop.regions[1];
    ValueMap<size_t> positions;
    Values pending = cond.results;
    for (size_t k = 0; k < loop.arguments.size(); ++k) {
      positions[loop.arguments[k]] = k;
      if (is_used(loop, k)) pending.push_back(loop.arguments[k]);
    }
    for (const Region& region : loop.regions) {
      for (const NodePtr& node : region.nodes) {
        if (node->has_effects) pending.push_back({node});
      }
    }
    std::vector<bool> is_live(loop.arguments.size());
    std::unordered_set<const Node*> seen;
    while (!pending.empty()) {
      const Value value = std::move(pending.back());
      pending.pop_back();
      if (value.node->depth < body.depth || !seen.insert(value.node.get()).second) continue;
      pending.insert(pending.end(), value.node->operands.begin(), value.node->operands.end());
      if (const auto found = positions.find(value); found != positions.end()) {
        is_live[found->second] = true;
        pending.push_back(body.results[found->second]);
      }
    }
    return is_live;
  }

  // What a region defines is forgotten when it ends.
  Region rewrite_scope(const Node& owner, const Region& region, const Values& results) {
    const size_t before = learned_.size();
    Region rewritten = rewrite_region(owner, region, results);
    for (; learned_.size() > before; learned_.pop_back()) known_.erase(learned_.back());
    return rewritten;
  }

  static std::string key_of(Op op, const Values& operands, const Attributes& attributes) {
    std::string key;
    append_number(key, static_cast<int>(op));
    append_attributes(key, attributes);
    for (const Value& operand : operands) {
      append_number(key, static_cast<int64_t>(operand.node->stamp));
      append_number(key, operand.index);
    }
    return key;
  }

  void remember(const std::string& key, const Value& value) {
    known_[key] = {value};
    learned_.push_back(key);
  }

  template <Op op>
  Value make(Values operands, AttributesOf<op> attributes) {
    return make(op, std::move(operands), std::move(attributes));
  }

  Value make(Op op, Values operands, Attributes attributes = {}) {
    const std::string key = key_of(op, operands, attributes);
    if (const Values& known = known_[key]; !known.empty()) return known[0];
    Value value = builder_.emit(op, std::move(operands), std::move(attributes));
    if (std::optional<Value> simpler = fold(*value.node)) value = *simpler;
    remember(key, value);
    return value;
  }

  Value splat(const Value& scalar, const Shape& shape) { return make<Op::Broadcast>({scalar}, {.shape = shape}); }

  Value filled(Bits bits, const Type& type) {
    return splat(make<Op::Constant>({}, {.dtype = type.dtype, .bits = bits}), type.shape);
  }

  std::optional<Value> fold(const Node& node) {
    if (node.op == Op::Size && !node.as<attr::Formula>().size.is_symbolic())
      return filled(node.as<attr::Formula>().size, node.type());
    if (node.operands.empty()) return std::nullopt;
    const Value& source = node.operands[0];
    if (node.type().elements() == 0) {
      return node.op == Op::Broadcast && source.op() == Op::Constant ? std::nullopt
                                                                     : std::optional(filled(0, node.type()));
    }
    // A product can take a transposed operand as it lies, so widening one need not move its elements.
    if (node.op == Op::Convert && is_opaque(source.dtype()) && source.op() == Op::Transpose) {
      return make(Op::Transpose, {make(Op::Convert, {source.operand(0)}, node.attributes)}, source.node->attributes);
    }
    if (is_elementwise(node.op)) {
      if (std::optional<Value> same = fold_identity(node)) return same;
      if (std::optional<Value> simpler = fold_test(node)) return simpler;
      return compute_before_broadcast(node);
    }
    if (node.op == Op::Window) return merge_windows(node);
    if (kind_of(node.op) == OpKind::View && is_splat(source)) return splat(source.operand(0), node.type().shape);
    return fold_movement(node, source);
  }

  // Neither x + 0 nor x * 0 is here for floats: they matter to -0, NaN and infinities.
  static std::optional<Value> fold_identity(const Node& node) {
    const Values& operands = node.operands;
    const bool exact = is_integer(node.type().dtype);
    switch (node.op) {
      case Op::Add:
        if (exact && equals(operands[0], 0)) return operands[1];
        if (exact && equals(operands[1], 0)) return operands[0];
        break;
      case Op::Sub:
        if (equals(operands[1], 0)) return operands[0];
        break;
      case Op::Mul:
        if (equals(operands[0], 1)) return operands[1];
        [[fallthrough]];
      case Op::Div:
        if (equals(operands[1], 1)) return operands[0];
        break;
      case Op::Select:
        if (const auto mask = uniform_constant(operands[0])) return operands[*mask ? 1 : 2];
        if (operands[1] == operands[2]) return operands[1];
        break;
      case Op::Convert:
      case Op::Bitcast:
        if (operands[0].type() == node.type()) return operands[0];
        break;
      default: break;
    }
    return std::nullopt;
  }

  // So that a loop which `break`s on a test is seen to depend on just that test.
  std::optional<Value> fold_test(const Node& node) {
    const Value& tested = node.operands[0];
    if (node.type() != Type{DType::Bool, {}}) return std::nullopt;
    if (node.op == Op::Not && tested.op() == Op::Not) return tested.operand(0);
    if (node.op == Op::Not && tested.op() == Op::Reduce && tested.as<attr::Reduce>().combiner == Op::Min) {
      return make<Op::Reduce>({make(Op::Not, {tested.operand(0)})},
                              {.dims = tested.as<attr::Reduce>().dims, .combiner = Op::Max});
    }
    if (node.op == Op::Eq && tested.dtype() == DType::Int64 && uniform_constant(tested) &&
        uniform_constant(node.operands[1])) {
      return filled(uniform_constant(tested) == uniform_constant(node.operands[1]), node.type());
    }
    if (node.op != Op::Eq || tested.op() != Op::Select || tested.dtype() != DType::Int64) return std::nullopt;
    const auto first = uniform_constant(tested.operand(1)), second = uniform_constant(tested.operand(2)),
               sought = uniform_constant(node.operands[1]);
    if (!first || !second || !sought) return std::nullopt;
    if ((first == sought) == (second == sought)) return filled(first == sought, node.type());
    return first == sought ? tested.operand(0) : make(Op::Not, {tested.operand(0)});
  }

  // Where every operand repeats along a dimension, the op need not run along it.
  std::optional<Value> compute_before_broadcast(const Node& node) {
    Ints varying;
    for (const Value& operand : node.operands) {
      if (operand.op() != Op::Broadcast) return std::nullopt;
      for (const int64_t dim : operand.as<attr::Broadcast>().dims) {
        if (!contains(varying, dim)) varying.push_back(dim);
      }
    }
    if (std::ssize(varying) == node.type().rank()) return std::nullopt;
    std::ranges::sort(varying);
    Values smaller;
    for (const Value& operand : node.operands) {
      Ints dims;
      for (const int64_t dim : operand.as<attr::Broadcast>().dims) {
        dims.push_back(std::ranges::find(varying, dim) - varying.begin());
      }
      smaller.push_back(
          make<Op::Broadcast>({operand.operand(0)}, {.shape = pick(node.type().shape, varying), .dims = dims}));
    }
    return make<Op::Broadcast>({make(node.op, smaller, node.attributes)},
                               {.shape = node.type().shape, .dims = varying});
  }

  std::optional<Value> fold_movement(const Node& node, const Value& source) {
    const Shape& shape = node.type().shape;
    const bool same_shape = source.shape() == shape;
    switch (node.op) {
      case Op::Broadcast:
        if (same_shape) return source;
        if (source.op() != Op::Broadcast) break;
        return make<Op::Broadcast>(
            {source.operand(0)},
            {.shape = shape, .dims = pick(node.as<attr::Broadcast>().dims, source.as<attr::Broadcast>().dims)});
      case Op::Reshape:
        if (same_shape) return source;
        if (source.op() != Op::Reshape) break;
        return make(Op::Reshape, {source.operand(0)}, node.attributes);
      case Op::Transpose:
        if (std::ranges::is_sorted(node.as<attr::Transpose>().dims)) return source;
        if (source.op() != Op::Transpose) break;
        return make<Op::Transpose>({source.operand(0)},
                                   {.dims = pick(source.as<attr::Transpose>().dims, node.as<attr::Transpose>().dims)});
      case Op::Slice:
        if (same_shape) return source;
        if (source.op() != Op::Concat) break;
        return slice_of_one_part(node, *source.node);
      case Op::DynamicSlice:
        if (same_shape) return source;
        if (source.op() == Op::UpdateSlice && is_same_part(node, *source.node)) return source.operand(1);
        break;
      case Op::Pad:
        if (same_shape) return source;
        if (source.type().elements() != 0) break;
        return splat(node.operands[1], shape);
      case Op::Concat:
        for (const Value& part : node.operands) {
          if (part.shape() == shape) return part;
        }
        break;
      case Op::Reduce:
        if (source.type().elements() == 0)
          return filled(identity_of(node.as<attr::Reduce>().combiner, source.dtype()), node.type());
        if (source.type().elements() != node.type().elements()) break;
        return make<Op::Reshape>({source}, {.shape = shape});
      case Op::Dot:
        if (source.type().elements() != 0) break;
        return filled(0, node.type());
      case Op::UpdateSlice:
        if (node.operands[1].shape() == shape) return node.operands[1];
        if (const Node& part = *node.operands[1].node; is_same_part(part, node) && part.operands[0] == source)
          return source;
        if (source.op() == Op::UpdateSlice && source.as<attr::Update>().steps == node.as<attr::Update>().steps &&
            std::equal(node.operands.begin() + 1, node.operands.end(), source.node->operands.begin() + 1))
          return source;
        [[fallthrough]];
      case Op::UpdateWindow:
      case Op::Scatter:
        if (node.operands[1].type().elements() == 0) return source;
        break;
      default: break;
    }
    return std::nullopt;
  }

  // A window that only gives another fill to the one beneath it.
  std::optional<Value> merge_windows(const Node& outer) {
    const Node& inner = *outer.operands[0].node;
    const size_t count = outer.as<attr::Window>().dims.size();
    if (inner.op != Op::Window || inner.as<attr::Window>().dims != outer.as<attr::Window>().dims ||
        inner.type() != outer.type()) {
      return std::nullopt;
    }
    for (size_t k = 2; k < 2 + count; ++k) {
      if (!equals(outer.operands[k], 0) || outer.operands[k + count] != inner.operands[k + count]) return std::nullopt;
    }
    Values operands = inner.operands;
    operands[1] = outer.operands[1];
    return make(Op::Window, std::move(operands), inner.attributes);
  }

  std::optional<Value> slice_of_one_part(const Node& slice, const Node& concat) {
    const int64_t dim = concat.as<attr::Concat>().dim;
    attr::Slice within = slice.as<attr::Slice>();
    const Size span = (within.shape[dim] - 1) * within.steps[dim] + 1;
    for (const Value& part : concat.operands) {
      if (surely_at_most(0, within.starts[dim]) && surely_at_most(within.starts[dim] + span, part.shape()[dim])) {
        return make(Op::Slice, {part}, within);
      }
      within.starts[dim] -= part.shape()[dim];
    }
    return std::nullopt;
  }

  const ValueMap<int> uses_;
  std::unordered_map<std::string, Values> known_;  // empty where nothing is known
  std::vector<std::string> learned_;
};

}  // namespace

Computation simplify(const Computation& computation) {
  // A carry that only a dropped carry of the loop around it used is dropped in the next round.
  const auto nested_results = [](const Computation& graph) {
    size_t count = 0;
    for_each_node(graph.body, [&](const NodePtr& node) {
      count += node->depth > 0 && !node->regions.empty() ? node->types.size() : 0;
    });
    return count;
  };
  Computation simpler = Simplifier(computation).run(computation);
  for (size_t before = nested_results(computation), now; (now = nested_results(simpler)) > 0 && now < before;
       before = now) {
    simpler = Simplifier(simpler).run(simpler);
  }
  return simpler;
}

}  // namespace tx
