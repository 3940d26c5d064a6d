#include "transforms/idle_lanes.h"

#include "ir/counted_loop.h"
#include "ir/structure.h"

namespace tx {
namespace {

bool is_any(const Value& value) {
  return value.op() == Op::Reduce && value.type() == Type{DType::Bool, {}} &&
         value.as<attr::Reduce>().combiner == Op::Max;
}

// The part of the condition that is not a counter's test.
Value flag_of(const Node& loop) {
  const auto counted = CountedLoop::of(loop);
  return counted ? counted->flag : loop.regions[0].results[0];
}

size_t position_in(const Values& values, const Value& value) {
  return std::ranges::find(values, value) - values.begin();
}

// Numbers values so that equal computations get equal numbers, and folds what an inactive lane's mask decides.
class Numbering {
 public:
  static constexpr int kFalse = -1, kTrue = -2;

  // `stand_ins` are numbered as the values that they map to.
  int of(const Value& value, const ValueMap<Value>& stand_ins = {}) {
    seen_.clear();
    return visit(value, stand_ins, 0);
  }

  void assume(int number, bool truth) { assumed_[number] = truth ? kTrue : kFalse; }

 private:
  static constexpr int kDeepest = 64;

  int named(const std::string& key) {
    const int number = numbers_.emplace(key, numbers_.size()).first->second;
    return assumed_.contains(number) ? assumed_.at(number) : number;
  }

  int visit(const Value& value, const ValueMap<Value>& stand_ins, int depth) {
    if (const auto found = seen_.find(value); found != seen_.end()) return found->second;
    const auto stand_in = stand_ins.find(value);
    const Value& own = stand_in == stand_ins.end() ? value : stand_in->second;
    const Node& node = *own.node;
    std::string key;
    const auto constant = uniform_constant(own);
    if (constant && !is_float(own.dtype()) && (*constant == 0 || own.dtype() == DType::Bool))
      return *constant ? kTrue : kFalse;
    if (!node.regions.empty() || node.has_effects || kind_of(node.op) == OpKind::Leaf || depth > kDeepest) {
      append_number(key, ~static_cast<int64_t>(node.stamp));
      append_number(key, own.index);
      return seen_[value] = named(key);
    }
    std::vector<int> operands;
    for (const Value& operand : node.operands) operands.push_back(visit(operand, stand_ins, depth + 1));
    if (const std::optional<int> folded = fold(node, operands)) return seen_[value] = *folded;
    append_number(key, static_cast<int>(node.op));
    append_attributes(key, node.attributes);
    for (const int operand : operands) append_number(key, operand);
    return seen_[value] = named(key);
  }

  // kFalse also stands for the integer 0.
  static std::optional<int> fold(const Node& node, const std::vector<int>& operands) {
    if (operands.empty()) return std::nullopt;
    const int left = operands[0], right = operands.back();
    const bool is_bool = node.type().dtype == DType::Bool;
    switch (node.op) {
      case Op::Select: return left < 0 ? std::optional(operands[left == kTrue ? 1 : 2]) : std::nullopt;
      case Op::Not: return left < 0 && is_bool ? std::optional(left == kTrue ? kFalse : kTrue) : std::nullopt;
      case Op::And: return left == kFalse || right == kFalse ? std::optional(kFalse) : std::nullopt;
      case Op::Or:
        if (is_bool && (left == kTrue || right == kTrue)) return kTrue;
        [[fallthrough]];
      case Op::Add: return right == kFalse ? std::optional(left) : left == kFalse ? std::optional(right) : std::nullopt;
      case Op::Convert: return left == kFalse && !is_float(node.type().dtype) ? std::optional(kFalse) : std::nullopt;
      case Op::Broadcast:
      case Op::Reshape: return left < 0 ? std::optional(left) : std::nullopt;
      default: return std::nullopt;
    }
  }

  std::unordered_map<std::string, int> numbers_;
  std::unordered_map<int, int> assumed_;
  ValueMap<int> seen_;
};

}  // namespace

const Node* find_any(const Node& loop) {
  const Value flag = flag_of(loop);
  if (!flag.node) return nullptr;
  const size_t position = position_in(loop.arguments, flag);
  const Value& source = position < loop.arguments.size() ? loop.regions[1].results[position] : flag;
  return is_any(source) && source.node->depth > loop.depth ? source.node.get() : nullptr;
}

bool can_stop_lanes(const Node& loop, LaneSplit& split) {
  const Values& next = loop.regions[1].results;
  const Value flag = flag_of(loop), &mask = split.any->operands[0];
  // It may be told by its opposite, as in `while not done.all()`.
  const bool idle_value = mask.op() == Op::Not;
  const Value& active = idle_value ? mask.operand(0) : mask;
  const bool is_carried = flag.op() == Op::Argument;
  // Nothing but the condition may know whether other lanes are active, and a skipped step must have no check.
  ValueMap<int> uses = count_uses(loop.regions[1]);
  const int in_body = is_carried ? uses[next[position_in(loop.arguments, flag)]] - 1 + uses[flag] : 0;
  if (in_body != 0 || loop.regions[0].has_effects() || loop.regions[1].has_effects()) return false;

  // The mask as a function of the carries, and any carry that holds it. After a step, it is known from them.
  ValueMap<Value> carried;
  for (size_t k = 0; is_carried && k < next.size(); ++k) {
    if (next[k] != active && next[k].node->depth > loop.depth) carried.emplace(next[k], loop.arguments[k]);
  }
  Values pending = {active};
  bool is_from_results = true;
  for (ValueSet seen; is_carried && !pending.empty();) {
    const Value value = std::move(pending.back());
    pending.pop_back();
    if (carried.contains(value) || value.node->depth <= loop.depth || !seen.insert(value).second) continue;
    is_from_results &= value.op() != Op::Argument && value.node->regions.empty();
    pending.insert(pending.end(), value.node->operands.begin(), value.node->operands.end());
  }
  Numbering numbering;
  if (is_from_results) numbering.assume(numbering.of(active, carried), idle_value);
  for (size_t k = 0; k < next.size(); ++k) {
    if (is_carried && next[k] == active) numbering.assume(numbering.of(loop.arguments[k]), idle_value);
  }

  const auto is_count = [&](size_t k) {
    return next[k].type() == Type{DType::Int64, {}} && next[k].op() == Op::Add &&
           next[k].operand(0) == loop.arguments[k] && uniform_constant(next[k].operand(1)) == 1;
  };
  for (size_t k = 0; k < next.size(); ++k) {
    const Value& argument = loop.arguments[k];
    // One that only keeps a count for after the loop is one too.
    const size_t kept = position_in(loop.arguments, next[k]);
    const bool counts = is_count(k) || (is_carried && kept < next.size() && is_count(kept) && uses[argument] == 0);
    if (counts) split.step_counts.push_back(static_cast<int64_t>(k));
    if (counts || argument == flag) continue;
    if (split.whole.contains(argument) || numbering.of(next[k]) != numbering.of(argument)) return false;
  }
  // It stays inactive, whatever the counters are by then.
  if (is_carried) return numbering.of(mask) == Numbering::kFalse;
  const Region behind = collect_region({active}, {}, loop.depth + 1);
  ValueMap<int> read = count_uses(behind);
  return std::ranges::none_of(split.step_counts, [&](int64_t k) { return read[loop.arguments[k]] > 0; });
}

}  // namespace tx
