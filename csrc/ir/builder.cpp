#include "ir/builder.h"

#include <atomic>
#include <utility>

#include "ir/type_rules.h"
#include "ir/verifier.h"
#include "support/error.h"

namespace tx {
namespace {

bool reads_changing_carry(const Region& cond, const Values& arguments, const Values& next) {
  const ValueMap<int> uses = count_uses(cond);
  for (size_t k = 0; k < std::min(arguments.size(), next.size()); ++k) {
    if (next[k] != arguments[k] && uses.contains(arguments[k])) return true;
  }
  return false;
}

}  // namespace

std::shared_ptr<Node> Builder::start(Op op, Values operands, Attributes attributes, int depth) {
  static std::atomic<uint64_t> clock;
  if (attributes.index() != default_attributes(op).index()) throw_wrong_attributes(op);
  auto node = std::make_shared<Node>();
  node->op = op;
  node->operands = std::move(operands);
  node->attributes = std::move(attributes);
  node->location = location;
  node->depth = depth;
  node->stamp = ++clock;
  ++size_;
  if (kind_of(op) != OpKind::Control && kind_of(op) != OpKind::Effect) {
    node->types.push_back(infer_type(op, node->operands, node->attributes));
  }
  return node;
}

Value Builder::emit(Op op, Values operands, Attributes attributes) {
  return emit_at(depth(), op, std::move(operands), std::move(attributes));
}

Value Builder::emit_at(int depth, Op op, Values operands, Attributes attributes) {
  TX_ASSERT(kind_of(op) != OpKind::Control && kind_of(op) != OpKind::Effect, "cannot emit ", name_of(op));
  return {start(op, std::move(operands), std::move(attributes), depth)};
}

Value Builder::constant(Bits bits, DType dtype) { return emit<Op::Constant>({}, {.dtype = dtype, .bits = bits}); }

Value Builder::integer(const Size& size) {
  return size.is_symbolic() ? emit<Op::Size>({}, {size}) : constant(size, DType::Int64);
}

Value Builder::size_leaf(const Size& size, bool is_inlined) {
  auto node = start(Op::Data, {}, attr::Data{.type = {DType::Int64}, .size = size}, 0);
  node->origin = is_inlined ? Origin::Inlined : Origin::DeviceData;
  return {std::move(node)};
}

Value Builder::data(const Type& type, Origin origin, Bits bits, Sizes strides, Payload payload) {
  if (strides.empty() || is_dense(type.shape, strides)) strides.clear();
  auto node = start(Op::Data, {}, attr::Data{type, std::move(strides), bits}, 0);
  node->origin = origin;
  node->payload = std::move(payload);
  return {std::move(node)};
}

Value Builder::parameter(const Type& type, int64_t id, Sizes strides) {
  return emit_at(0, Op::Parameter, {}, attr::Parameter{type, std::move(strides), id});
}

NodePtr Builder::effect(Op op, Values operands, std::vector<Type> types, attr::Effect attributes, Payload payload) {
  auto node = start(op, std::move(operands), std::move(attributes), depth());
  node->types = std::move(types);
  node->payload = std::move(payload);
  node->has_effects = true;
  verify_signature(*node);
  effects_.back().push_back(node);
  return node;
}

Value Builder::argument(const Type& type, int depth) {
  return emit_at(depth + 1, Op::Argument, {}, attr::Declared{type.shape, type.dtype});
}

void Builder::open_region() { effects_.emplace_back(); }

Region Builder::close_region(Values results) {
  TX_ASSERT(depth() > 0, "no region is open");
  Region region = collect_region(std::move(results), effects_.back(), depth());
  effects_.pop_back();
  return region;
}

NodePtr Builder::loop(Values initial, Values arguments, Region cond, Region body, attr::Loop attributes) {
  TX_ASSERT(initial.size() == arguments.size(), "a loop needs one initial value for each argument");
  auto node = start(Op::While, std::move(initial), std::move(attributes), depth());
  node->types = types_of(arguments);
  // One whose condition never changes may never end, so it must run although nothing needs its results.
  node->has_effects = !cond.has_effects() && !reads_changing_carry(cond, arguments, body.results);
  node->arguments = std::move(arguments);
  return finish_control(std::move(node), {std::move(cond), std::move(body)});
}

NodePtr Builder::cond(Value predicate, Region on_true, Region on_false) {
  auto node = start(Op::Cond, {std::move(predicate)}, {}, depth());
  node->types = types_of(on_true.results);
  return finish_control(std::move(node), {std::move(on_true), std::move(on_false)});
}

NodePtr Builder::composite(Values operands, attr::Composite attributes, Values arguments, std::vector<Region> regions) {
  auto node = start(Op::Composite, std::move(operands), std::move(attributes), depth());
  node->types = types_of(regions.at(0).results);
  node->arguments = std::move(arguments);
  node->has_effects = node->as<attr::Composite>().has_side_effect;
  return finish_control(std::move(node), std::move(regions));
}

NodePtr Builder::finish_control(std::shared_ptr<Node> node, std::vector<Region> regions) {
  node->regions = std::move(regions);
  ValueSet captured;
  for (const Region& region : node->regions) {
    for (const Value& value : region.captures) {
      if (captured.insert(value).second) node->operands.push_back(value);
    }
    node->has_effects |= region.has_effects();
  }
  verify_signature(*node);
  if (node->has_effects) effects_.back().push_back(node);
  return node;
}

std::vector<NodePtr> Builder::take_effects() { return std::exchange(effects_.back(), {}); }

}  // namespace tx
