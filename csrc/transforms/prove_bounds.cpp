#include "transforms/prove_bounds.h"

#include <cmath>
#include <limits>

#include "ir/size_arithmetic.h"
#include "ir/size_guards.h"
#include "ir/structure.h"
#include "transforms/integers.h"

namespace tx {
namespace {

// A double counts exactly up to here. What may be larger is taken to be anything.
constexpr double kExactLimit = 0x1p52;
// A count that goes up by one cannot overflow: no loop takes this many steps.
constexpr double kEndlessSteps = kExactLimit / 4;
// A larger offset is more often an argument than part of a stencil.
constexpr int64_t kLargestInlinedOffset = 4;
constexpr int kDeepestIndex = 6;

// Of all the elements of a value. Both ends are included.
struct Bounds {
  double lowest = -std::numeric_limits<double>::infinity(), highest = std::numeric_limits<double>::infinity();

  bool is_finite() const { return lowest >= -kExactLimit && highest <= kExactLimit; }
  double magnitude() const { return std::max(-lowest, highest); }
};

// What write_formula needs to find a formula's bounds.
struct IntervalWriter {
  Bounds constant(int64_t number) const { return {static_cast<double>(number), static_cast<double>(number)}; }
  Bounds symbol(int64_t) const { return {kLowestSymbol, kHighestSymbol}; }
  Bounds apply(Op op, const Bounds& left, const Bounds& right) const {
    switch (op) {
      case Op::Add: return {left.lowest + right.lowest, left.highest + right.highest};
      case Op::Sub: return {left.lowest - right.highest, left.highest - right.lowest};
      case Op::Min: return {std::min(left.lowest, right.lowest), std::min(left.highest, right.highest)};
      case Op::Max: return {std::max(left.lowest, right.lowest), std::max(left.highest, right.highest)};
      case Op::Mul: {
        const auto [lowest, highest] = std::minmax({left.lowest * right.lowest, left.lowest * right.highest,
                                                    left.highest * right.lowest, left.highest * right.highest});
        return {lowest, highest};
      }
      case Op::Div:
        if (left.lowest < 0 || right.lowest <= 0) return {-kExactLimit * 2, kExactLimit * 2};
        return {std::floor(left.lowest / right.highest), std::floor(left.highest / right.lowest)};
      default: return {};
    }
  }
};

Bounds bounds_of_size(const Size& size) {
  IntervalWriter intervals;
  return write_formula(size.expr(), intervals);
}

bool has_own_value(const Value& value) {
  return value.op() == Op::Constant ||
         (value.op() == Op::Data && !is_size(value) && !value.node->payload && value.shape().empty());
}

class BoundsProver : public Integers {
 public:
  Facts run(const Region& region) {
    visit(region, false);
    return std::move(facts_);
  }

 private:
  std::optional<int64_t> known(const Value& value) const override {
    return has_own_value(value) ? std::optional(bits_in(*value.node)) : std::nullopt;
  }

  bool is_exact(const Value& value) const override { return range_of(value).is_finite(); }

  Constraints bounds_of(int unknown) override {
    Constraints constraints = Integers::bounds_of(unknown);
    if (const Bounds range = range_of(value_of(unknown)); range.is_finite()) {
      constraints.push_back(Affine::of(unknown) - static_cast<int64_t>(range.lowest));
      constraints.push_back(Affine{static_cast<int64_t>(range.highest)} - Affine::of(unknown));
    }
    return constraints;
  }

  Bounds range_of(const Value& value) const {
    if (has_own_value(value) && !is_opaque(value.dtype())) {
      const double number = number_of(bits_in(*value.node), value.dtype());
      return {number, number};
    }
    if (is_size(value)) return bounds_of_size(*size_in(value));
    const auto found = ranges_.find(value);
    return found == ranges_.end() ? Bounds{} : found->second;
  }

  void visit(const Region& region, bool is_in_loop) {
    for (const NodePtr& node : region.nodes) {
      if (node->op == Op::While) {
        visit_loop(*node);
      } else if (node->op == Op::Cond) {
        visit_cond(*node, is_in_loop);
      } else if (node->op == Op::Check) {
        if (is_in_loop && note(is_always(node->operands[0], true))) facts_.passing_checks.insert(node.get());
      } else if (node->regions.empty() && node->types.size() == 1) {
        if (is_in_loop) visit_access(*node);
        if (is_in_loop && node->op == Op::Eq && node->operands[0].op() == Op::Cond) inline_codes(node->operands[0]);
        if (is_in_loop && (node->op == Op::Div || node->op == Op::Rem)) inline_divisor(node->operands[1]);
        if (node->type().dtype == DType::Int64 || node->type() == Type{DType::Float64, {}}) bound({node}, is_in_loop);
      }
    }
  }

  // The condition also runs with the counter at its end, so nothing is proved there.
  void visit_loop(const Node& node) {
    for (size_t k = 0; k < node.arguments.size(); ++k) {
      const Value &argument = node.arguments[k], &next = node.regions[1].results[k];
      const Bounds first = range_of(node.operands[k]);
      const bool counts = argument.dtype() == DType::Int64 && next.op() == Op::Add && next.operand(0) == argument &&
                          known(next.operand(1)) == 1;
      if (counts && first.magnitude() <= kEndlessSteps) ranges_[argument] = {first.lowest, 2 * kEndlessSteps};
    }
    if (const auto loop = CountedLoop::of(node)) {
      const Bounds begin = range_of(loop->begin), end = range_of(loop->end);
      if (begin.is_finite() && end.is_finite()) {
        ranges_[loop->counter] = {begin.lowest, std::max(begin.lowest, end.highest - 1)};
        // Of a loop without steps anything could be proved, which would only make it another program.
        if (end.highest > begin.lowest) enter(*loop);
      }
    }
    visit(node.regions[1], true);
  }

  void visit_cond(const Node& node, bool is_in_loop) {
    for (const int side : {0, 1}) {
      const size_t before = assumed_.size();
      for (Affine& constraint : assuming(node.operands[0], side == 0)) assumed_.push_back(std::move(constraint));
      // The same for a branch that is never taken.
      if (assumed_.size() > before && !may_hold(completed(assumed_))) assumed_.resize(before);
      visit(node.regions[side], is_in_loop);
      assumed_.resize(before);
    }
  }

  bool note(bool verdict) {
    facts_.key += verdict ? '1' : '0';
    return verdict;
  }

  void visit_access(const Node& node) {
    const std::span starts = starts_of(node);
    for (int64_t dim = 0; dim < std::ssize(starts); ++dim) {
      if (starts[dim].op() == Op::Constant) continue;
      const bool is_read = node.op == Op::DynamicSlice;
      const Type& part = is_read ? node.type() : node.operands[1].type();
      const Size span = is_read ? part.shape[dim]
                        : contains(node.as<attr::Update>().dims, dim)
                            ? Size(1)
                            : (part.shape[dim] - 1) * node.as<attr::Update>().steps[dim] + 1;
      if (note(is_within(starts[dim], node.operands[0].shape()[dim] - span))) facts_.in_bounds[&node].push_back(dim);
      if (part.elements() == 1 && node.operands[0].node->depth > 0) inline_offsets(starts[dim], 0);
    }
  }

  // Which steps depend on which follows from the distances between the elements that a loop reads and writes.
  void inline_offsets(const Value& index, int depth) {
    const Op op = index.op();
    if (const auto chosen = facts_.chosen_operands.find(index.node.get()); chosen != facts_.chosen_operands.end()) {
      return inline_offsets(index.operand(chosen->second), depth);
    }
    if ((op != Op::Add && op != Op::Sub && op != Op::Mul) || depth > kDeepestIndex) return;
    for (const Value& operand : index.node->operands) {
      if (operand.op() != Op::Data || !has_own_value(operand)) {
        inline_offsets(operand, depth + 1);
      } else {
        inline_if(op == Op::Mul || range_of(operand).magnitude() <= kLargestInlinedOffset, operand);
      }
    }
  }

  // A branch says by a small number whether it has met `break`, and the loop's condition tests that.
  void inline_codes(const Value& chosen) {
    for (const Region& branch : chosen.node->regions) {
      const Value& code = branch.results[chosen.index];
      if (code.op() == Op::Data && has_own_value(code) && code.dtype() == DType::Int64)
        inline_if(range_of(code).magnitude() <= kLargestInlinedOffset, code);
    }
  }

  // Vectors have no integer division, but halving is a shift.
  void inline_divisor(const Value& divisor) {
    if (divisor.op() != Op::Broadcast || !is_integer(divisor.dtype())) return;
    const Value& leaf = divisor.operand(0);
    if (leaf.op() == Op::Data && has_own_value(leaf)) inline_if(leaf.as<attr::Data>().bits == 2, leaf);
  }

  void inline_if(bool is_wanted, const Value& leaf) {
    if (!note(is_wanted)) return;
    facts_.constant_leaves.insert(leaf.node.get());
    append_number(facts_.key, bits_in(*leaf.node));
  }

  bool is_impossible(Constraints constraints) {
    constraints.insert(constraints.end(), assumed_.begin(), assumed_.end());
    return !may_hold(completed(std::move(constraints)));
  }

  bool is_within(const Value& index, const Size& highest) {
    const Bounds range = range_of(index);
    return (range.lowest >= 0 || is_impossible({of(index) * -1 - 1})) &&
           (range.highest <= bounds_of_size(highest).lowest || is_impossible({of(index) - of(highest) - 1}));
  }

  bool is_always(const Value& predicate, bool truth, int depth = 0) {
    const Op op = predicate.op();
    if (depth > kDeepestIndex) return false;
    if (op == Op::Not) return is_always(predicate.operand(0), !truth, depth + 1);
    if (op == (truth ? Op::And : Op::Or)) {
      return is_always(predicate.operand(0), truth, depth + 1) && is_always(predicate.operand(1), truth, depth + 1);
    }
    if (op == (truth ? Op::Or : Op::And)) {
      return is_always(predicate.operand(0), truth, depth + 1) || is_always(predicate.operand(1), truth, depth + 1);
    }
    if (op != Op::Lt && op != Op::Le && op != (truth ? Op::Ne : Op::Eq)) return false;
    const Bounds left = range_of(predicate.operand(0)), right = range_of(predicate.operand(1));
    if (op == Op::Ne || op == Op::Eq)
      return left.is_finite() && right.is_finite() && (left.highest < right.lowest || right.highest < left.lowest);
    const Bounds &low = truth ? left : right, &high = truth ? right : left;
    const bool is_strict = truth == (op == Op::Lt);
    // A value without finite bounds may be NaN, and an integer beyond them may have been rounded.
    if ((left.is_finite() || right.is_finite()) && std::isfinite(low.highest) && std::isfinite(high.lowest) &&
        (is_strict ? low.highest < high.lowest : low.highest <= high.lowest)) {
      return true;
    }
    return predicate.operand(0).type() == Type{DType::Int64, {}} && is_impossible(assuming(predicate, !truth));
  }

  void bound(const Value& value, bool is_in_loop) {
    const Bounds range = bounds_from_operands(value, is_in_loop);
    if (range.is_finite() && value.type().usual_elements() > 0) ranges_[value] = range;
  }

  // A negative index counts from the end.
  Bounds bound_select(const Value& value, bool is_in_loop) {
    const Value& test = value.operand(0);
    const bool wraps = test.op() == Op::Lt && test.operand(0).dtype() == DType::Int64 &&
                       value.dtype() == DType::Int64 && uniform_constant(test.operand(1)) == 0;
    for (const int operand : {2, 1}) {
      if (!is_in_loop || !wraps || !note(is_always(test, operand == 1))) continue;
      facts_.chosen_operands[value.node.get()] = operand;
      if (value.shape().empty()) forms_[value] = Affine(of(value.operand(operand)));
      return range_of(value.operand(operand));
    }
    const Bounds first = range_of(value.operand(1)), second = range_of(value.operand(2));
    if (!first.is_finite() || !second.is_finite()) return {};
    return {std::min(first.lowest, second.lowest), std::max(first.highest, second.highest)};
  }

  Bounds bounds_from_operands(const Value& value, bool is_in_loop) {
    const Node& node = *value.node;
    if (node.op == Op::Iota) return {0, bounds_of_size(value.shape()[node.as<attr::Iota>().dim] - 1).highest};
    if (node.op == Op::Select) return bound_select(value, is_in_loop);
    if (node.operands.empty()) return {};
    const Bounds left = range_of(node.operands[0]), right = range_of(node.operands.back());
    const bool is_integral = value.dtype() == DType::Int64;
    if (node.op == Op::Rem && is_integral && right.is_finite() && right.lowest > 0) {
      return {left.lowest >= 0 ? 0 : 1 - right.highest, right.highest - 1};
    }
    if (!left.is_finite() || !right.is_finite()) return {};
    switch (node.op) {
      case Op::Convert: return is_integer(node.operands[0].dtype()) ? left : Bounds{};
      case Op::Reduce: {
        const bool picks = node.as<attr::Reduce>().combiner == Op::Min || node.as<attr::Reduce>().combiner == Op::Max;
        return picks ? left : Bounds{};
      }
      case Op::Broadcast:
      case Op::Reshape: return left;
      case Op::Neg: return {-left.highest, -left.lowest};
      case Op::Abs: return {0, left.magnitude()};
      default: return node.op == Op::Div && !is_integral ? Bounds{} : IntervalWriter().apply(node.op, left, right);
    }
  }

  Facts facts_;
  ValueMap<Bounds> ranges_;  // the finite ones
  Constraints assumed_;      // by the branches around the current node
};

}  // namespace

Facts prove_bounds(const Region& recorded) {
  const auto is_loop = [](const Node& node) { return node.op == Op::While; };
  const bool has_loop =
      std::ranges::any_of(recorded.nodes, [&](const NodePtr& node) { return is_or_holds(*node, is_loop); });
  return has_loop ? BoundsProver().run(recorded) : Facts{};
}

}  // namespace tx
