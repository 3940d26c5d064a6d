#include "ir/graph.h"

#include <algorithm>
#include <atomic>

#include "support/error.h"

namespace tx {

namespace {

std::atomic<int64_t> node_count = 0;

}  // namespace

int64_t live_nodes() { return node_count.load(std::memory_order_relaxed); }

Node::Node() { node_count.fetch_add(1, std::memory_order_relaxed); }

// A long chain would overflow the stack if each node released the next from its own destructor.
Node::~Node() {
  node_count.fetch_sub(1, std::memory_order_relaxed);
  thread_local std::vector<NodePtr>* releasing = nullptr;
  std::vector<NodePtr> pending;
  std::vector<NodePtr>& queue = releasing ? *releasing : pending;
  for (Value& operand : operands) queue.push_back(std::move(operand.node));
  if (releasing) return;
  releasing = &pending;
  regions.clear();
  while (!pending.empty()) {
    const NodePtr next = std::move(pending.back());
    pending.pop_back();
  }
  releasing = nullptr;
}

std::string place_text(const Location& location) {
  return location ? " at " + location->file + ":" + std::to_string(location->line) : "";
}

bool Region::has_effects() const {
  return std::ranges::any_of(nodes, [](const NodePtr& node) { return node->has_effects; });
}

Values results_of(const NodePtr& node) {
  Values results;
  for (int index = 0; index < std::ssize(node->types); ++index) results.push_back({node, index});
  return results;
}

std::vector<Type> types_of(const Values& values) {
  std::vector<Type> types;
  for (const Value& value : values) types.push_back(value.type());
  return types;
}

void throw_wrong_attributes(Op op) { TX_ASSERT(false, name_of(op), " is given the attributes of another op"); }

Bits bits_in(const Node& node) {
  return node.op == Op::Constant ? node.as<attr::Constant>().bits : node.as<attr::Data>().bits;
}

const Ints& in_bounds_of(const Node& node) {
  static const Ints none;
  if (const auto* const update = std::get_if<attr::Update>(&node.attributes)) return update->in_bounds;
  return node.op == Op::DynamicSlice ? node.as<attr::DynamicSlice>().in_bounds : none;
}

const Ints& limited_dims_of(const Node& node) {
  return node.op == Op::Window ? node.as<attr::Window>().dims : node.as<attr::Update>().dims;
}

LayoutPtr layout_in(const Node& node) {
  return std::visit(
      [](const auto& own) -> LayoutPtr {
        if constexpr (requires { own.type; }) return own.type.layout;
        return nullptr;
      },
      node.attributes);
}

std::optional<Size> size_in(const Value& value) {
  switch (value.op()) {
    case Op::Size: return value.as<attr::Formula>().size;
    case Op::Data: return value.as<attr::Data>().size;
    case Op::Constant: return value.as<attr::Constant>().bits;
    default: return std::nullopt;
  }
}

std::optional<Bits> uniform_constant(const Value& value) {
  if (value.op() == Op::Broadcast) return uniform_constant(value.operand(0));
  if (value.op() == Op::Constant) return value.as<attr::Constant>().bits;
  return std::nullopt;
}

Region collect_region(Values results, const std::vector<NodePtr>& effects, int depth) {
  Region region{.depth = depth, .results = std::move(results)};
  std::unordered_set<const Node*> seen;
  const auto reach = [&](const NodePtr& node) {
    if (node->depth >= depth && node->op != Op::Argument && seen.insert(node.get()).second) {
      region.nodes.push_back(node);
    }
  };
  for (const Value& result : region.results) reach(result.node);
  for (const NodePtr& effect : effects) reach(effect);
  for (size_t next = 0; next < region.nodes.size(); ++next) {
    const Node& node = *region.nodes[next];
    for (const Value& operand : node.operands) reach(operand.node);
  }
  std::ranges::sort(region.nodes, {}, &Node::stamp);

  ValueSet captured;
  const auto capture = [&](const Value& value) {
    if (value.node->depth < depth && captured.insert(value).second) region.captures.push_back(value);
  };
  for (const NodePtr& node : region.nodes) std::ranges::for_each(node->operands, capture);
  std::ranges::for_each(region.results, capture);
  return region;
}

std::optional<Values> leaves_behind(const Value& value) {
  const auto is_argument = [](const Value& operand) { return operand.op() == Op::Argument; };
  if (is_argument(value)) return std::nullopt;
  const Region region = collect_region({value}, {}, 0);
  Values leaves;
  for (const NodePtr& node : region.nodes) {
    if (std::ranges::any_of(node->operands, is_argument)) return std::nullopt;
    if (node->op == Op::Data) leaves.push_back({node});
  }
  bool calls = false;
  for_each_node(region, [&](const NodePtr& node) { calls |= node->op == Op::Call; });
  return calls ? std::nullopt : std::optional(leaves);
}

Values matching_nodes(const Values& values, const std::function<bool(const Node&)>& matches) {
  Values found;
  for (const NodePtr& node : collect_region(values, {}, 0).nodes) {
    if (is_or_holds(*node, matches)) found.push_back({node});
  }
  return found;
}

bool combines_two_products(const Node& node) {
  const auto is_product = [](const Value& term) {
    const Value* value = &term;
    while (value->op() == Op::Neg || kind_of(value->op()) == OpKind::View) value = &value->operand(0);
    return value->op() == Op::Mul;
  };
  return (node.op == Op::Add || node.op == Op::Sub) && is_float(node.type().dtype) &&
         std::ranges::all_of(node.operands, is_product);
}

bool has_side_effect(const Node& node) {
  return is_or_holds(
      node, [](const Node& inner) { return inner.op == Op::Composite && inner.as<attr::Composite>().has_side_effect; });
}

ValueMap<int> count_uses(const Region& region) {
  ValueMap<int> uses;
  for (const Value& result : region.results) ++uses[result];
  for_each_node(region, [&](const NodePtr& node) {
    for (const Value& operand : node->operands) ++uses[operand];
    for (const Region& inner : node->regions) {
      for (const Value& result : inner.results) ++uses[result];
    }
  });
  return uses;
}

}  // namespace tx
