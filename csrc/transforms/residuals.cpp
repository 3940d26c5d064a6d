#include "transforms/residuals.h"

#include <functional>

namespace tx::gradient {
namespace {

// A part is saved in place of the whole if it is this many times smaller.
constexpr int64_t kSmallPart = 4;

// The values at which a walk back from the region's results and checks stops.
Values walk_until(const Region& region, const std::function<bool(const Value&)>& stops_at) {
  Values found;
  ValueSet seen;
  std::unordered_set<const Node*> needed;
  const auto need = [&](const Value& value) {
    if (value.node->depth < region.depth || !seen.insert(value).second) return;
    if (stops_at(value)) {
      found.push_back(value);
    } else {
      needed.insert(value.node.get());
    }
  };
  for (const Value& result : region.results) need(result);
  for (auto node = region.nodes.rbegin(); node != region.nodes.rend(); ++node) {
    if (!needed.contains(node->get()) && !(*node)->types.empty()) continue;
    for (const Value& operand : (*node)->operands) need(operand);
  }
  return found;
}

// Whether it is a carry, but for views and writes.
bool is_carried(const Value* value, int depth) {
  while (kind_of(value->op()) == OpKind::View || kind_of(value->op()) == OpKind::Update) value = &value->operand(0);
  return value->op() == Op::Argument && value->node->depth == depth;
}

}  // namespace

Values residuals_of_step(const Region& backward, uint64_t forward_end) {
  return walk_until(backward, [&](const Value& value) {
    const Op op = value.op();
    if (value.node->stamp > forward_end) return false;
    if (op == Op::Argument || op == Op::Call) return true;
    return (op == Op::Slice || op == Op::DynamicSlice || op == Op::Window || op == Op::Gather) &&
           kSmallPart * value.type().usual_bytes() <= value.operand(0).type().usual_bytes() &&
           is_carried(&value.operand(0), backward.depth);
  });
}

Values residuals_of_program(const Region& backward, uint64_t forward_end, const Values& also_forward) {
  std::unordered_set<const Node*> late;
  for (const Value& value : also_forward) late.insert(value.node.get());
  return walk_until(backward, [&](const Value& value) {
    const OpKind kind = kind_of(value.op());
    if (value.node->stamp > forward_end) return late.contains(value.node.get());
    // Scalars that come from literals stay in the program, where they may be constants.
    if (value.op() == Op::Data) return value.node->payload != nullptr;
    return kind != OpKind::View && kind != OpKind::Generator && value.op() != Op::StreamLayout;
  });
}

Values arguments_read(const Region& region) {
  return walk_until(region, [](const Value& value) { return value.op() == Op::Argument; });
}

}  // namespace tx::gradient
