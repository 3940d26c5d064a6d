#include "ir/lowering_context.h"

#include <algorithm>
#include <cmath>

#include "ir/rewriter.h"
#include "ir/structure.h"
#include "ir/verifier.h"
#include "support/error.h"

namespace tx {
namespace {

bool is_special(const Node& leaf) {
  const double value = number_of(bits_in(leaf), leaf.type().dtype);
  return value == 0 || std::abs(value) == 1;
}

bool flag_by_policy(const Node& leaf, SpecialScalars policy) {
  if (policy == SpecialScalars::Frozen) return leaf.payload != nullptr;
  switch (leaf.origin) {
    case Origin::ScalarTensor: return policy != SpecialScalars::Inline || !is_special(leaf);
    case Origin::Literal: return policy == SpecialScalars::DeviceData || !is_special(leaf);
    case Origin::Inlined: return false;
    default: return true;
  }
}

// Puts the leaves first: the inputs, then the others as they are first read. When a leaf was made is history, and
// must not change the cache key.
void order_leaves_by_use(Region& region, const Values& inputs) {
  std::unordered_map<const Node*, size_t> ranks;
  const auto note = [&](const Values& values) {
    for (const Value& value : values) {
      if (value.op() == Op::Data) ranks.emplace(value.node.get(), ranks.size());
    }
  };
  note(inputs);
  for (const NodePtr& node : region.nodes) note(node->operands);
  note(region.results);
  const auto others =
      std::ranges::stable_partition(region.nodes, [](const NodePtr& node) { return node->op == Op::Data; });
  const std::ranges::subrange leaves(region.nodes.begin(), others.begin());
  for (const NodePtr& leaf : leaves) ranks.emplace(leaf.get(), ranks.size());
  std::ranges::sort(leaves, {}, [&](const NodePtr& leaf) { return ranks.at(leaf.get()); });
}

class Closer : public Rewriter {
 public:
  explicit Closer(const Facts& facts) : facts_(facts) {}

  Computation close(const Region& body, const Values& parameter_leaves) {
    Computation computation;
    for (const Value& leaf : parameter_leaves) {
      builder_.location = leaf.node->location;
      const int64_t id = std::ssize(computation.parameters);
      computation.parameters.push_back(builder_.parameter(leaf.type(), id, leaf.as<attr::Data>().strides));
      if (!facts_.constant_leaves.contains(leaf.node.get())) replacements_[leaf] = computation.parameters.back();
    }
    computation.body = rewrite_body(body);
    return computation;
  }

 private:
  Value rewrite(const Node& node, Values operands) override {
    if (const auto chosen = facts_.chosen_operands.find(&node); chosen != facts_.chosen_operands.end()) {
      return operands[chosen->second];
    }
    if (const auto dims = facts_.in_bounds.find(&node); dims != facts_.in_bounds.end()) {
      Attributes attributes = node.attributes;
      in_bounds_of(attributes) = dims->second;
      return builder_.emit(node.op, std::move(operands), std::move(attributes));
    }
    if (node.op != Op::Data) return Rewriter::rewrite(node, std::move(operands));
    if (const auto& size = node.as<attr::Data>().size) return word(*size);
    return builder_.emit<Op::Constant>({}, {.dtype = node.type().dtype, .bits = bits_in(node), .was_leaf = true});
  }

  Values rewrite_effect(const Node& node, Values operands) override {
    const attr::Effect attributes{next_handler_++, node.as<attr::Effect>().name};
    if (facts_.passing_checks.contains(&node)) return {};
    return results_of(builder_.effect(node.op, std::move(operands), node.types, attributes, node.payload));
  }

  const Facts& facts_;
  int64_t next_handler_ = 0;
};

}  // namespace

LoweringContext::LoweringContext(SpecialScalars policy, const Request& request) {
  ValueSet required;
  for (const Values* declared : {&request.inputs, &request.last_inputs}) {
    for (const Value& input : *declared) {
      TX_ASSERT(input.op() == Op::Data, "an input must be a data leaf");
      if (input.node->origin == Origin::Inlined) {
        throw RuleError("a scalar made with device_data=False is a constant, so it cannot be an input");
      }
      if (!required.insert(input).second) throw RuleError("one tensor is declared as two inputs");
    }
  }

  Values results = request.outputs;
  std::vector<NodePtr> roots = request.effects;
  for (const auto& [leaf, value] : request.writes) {
    written_.push_back(leaf);
    results.push_back(value);
    roots.push_back(leaf.node);
  }
  for (const Value& input : required) roots.push_back(input.node);
  body_ = collect_region(std::move(results), roots, 0);
  order_leaves_by_use(body_, request.inputs);

  leaves_ = request.inputs;
  ValueMap<int64_t> positions;
  for (const NodePtr& node : body_.nodes) {
    if (node->op != Op::Data) continue;
    positions.emplace(Value{node}, std::ssize(positions));
    if (!required.contains({node})) leaves_.push_back({node});
  }
  leaves_.insert(leaves_.end(), request.last_inputs.begin(), request.last_inputs.end());

  required.insert(written_.begin(), written_.end());
  for_each_node(body_, [&](const NodePtr& node) {
    if (node->op != Op::While || policy == SpecialScalars::Frozen) return;
    for (size_t k = 0; k < node->arguments.size(); ++k) {
      const Value& initial = node->operands[k];
      const Value& leaf = initial.op() == Op::Convert ? initial.operand(0) : initial;
      if (leaf.node->origin != Origin::Inlined) required.insert(leaf);
    }
  });
  for (const Value& leaf : leaves_) {
    device_data_.push_back(required.contains(leaf) || flag_by_policy(*leaf.node, policy));
  }

  structure_ = structure_of(body_);
  for (size_t k = 0; k < leaves_.size(); ++k) {
    if (!is_size(leaves_[k]) || device_data_[k]) continue;
    append_number(structure_, static_cast<int64_t>(k));
    append_size(structure_, *size_in(leaves_[k]));
  }
  for (const Values* listed : {&leaves_, &written_}) {
    for (const Value& leaf : *listed) append_number(structure_, positions.at(leaf));
  }
}

LoweringContext::Constants LoweringContext::constants() const {
  Constants constants;
  for (size_t k = 0; k < leaves_.size(); ++k) {
    if (!device_data_[k]) constants.emplace_back(k, leaves_[k].as<attr::Data>().bits);
  }
  return constants;
}

void LoweringContext::keep_constant_only(const Constants& earlier) {
  for (const auto& constant : constants()) {
    if (leaves_[constant.first].node->origin == Origin::Literal && !std::ranges::binary_search(earlier, constant)) {
      device_data_[constant.first] = true;
    }
  }
}

Values LoweringContext::parameters() const {
  Values parameters;
  for (size_t k = 0; k < leaves_.size(); ++k) {
    if (device_data_[k]) parameters.push_back(leaves_[k]);
  }
  return parameters;
}

std::vector<Payload> LoweringContext::handlers() const {
  std::vector<Payload> handlers;
  for_each_node(body_, [&](const NodePtr& node) {
    if (kind_of(node->op) == OpKind::Effect) handlers.push_back(node->payload);
  });
  return handlers;
}

Computation LoweringContext::computation(const std::string& name, const Facts& facts) const {
  const Values leaves = parameters();
  Computation computation = Closer(facts).close(body_, leaves);
  computation.name = name;
  ValueMap<int64_t> ids;
  for (const Value& leaf : leaves) ids.emplace(leaf, std::ssize(ids));
  for (const Value& leaf : written_) computation.written.push_back(ids.at(leaf));
  verify(computation);
  return computation;
}

std::vector<LoopSignature> LoweringContext::loop_signatures() const {
  std::vector<LoopSignature> signatures;
  for_each_node(computation("").body, [&](const NodePtr& node) {
    if (node->op != Op::While) return;
    std::vector<Type> inputs = types_of(node->arguments), outputs = types_of(node->regions[1].results);
    for (size_t k = node->arguments.size(); k < node->operands.size(); ++k) {
      if (node->operands[k].op() == Op::Constant) continue;
      inputs.push_back(node->operands[k].type());
      outputs.push_back(node->operands[k].type());
    }
    signatures.push_back({inputs, inputs, outputs});
  });
  return signatures;
}

}  // namespace tx
