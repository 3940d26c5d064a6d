#include "device/expansion.h"

#include <set>

#include "ir/rewriter.h"

namespace tx::device {
namespace {

// A factorisation may not converge. A convolution can only run out of memory, as anything can.
bool can_fail(const Node& node) {
  return node.has_effects || (node.op == Op::Aten && !node.attributes.name.starts_with("aten::convolution"));
}

class Instantiator : public Rewriter {
 public:
  Instantiator(const Expansion& expansion, const double* numbers, const Location& line)
      : expansion_(expansion), numbers_(numbers), line_(line) {}

  Instance copy(const Values& operands, bool commits) {
    for (size_t k = 0; k < operands.size(); ++k) replacements_.emplace(expansion_.inputs[k], operands[k]);
    rewrite_nodes(expansion_.fallible);
    if (commits) builder_.keep_effect(commit_node());
    rewrite_nodes(expansion_.rest);
    for (const Expansion::Product& product : expansion_.products)
      instance_.products.push_back(replacement(product.value));
    instance_.effects = builder_.take_effects();
    return std::move(instance_);
  }

 private:
  Location location_of(const Node& node) const override { return node.depth == 0 ? line_ : node.location; }

  Value rewrite(const Node& node, Values operands) override {
    if (node.op != Op::Data) return Rewriter::rewrite(node, std::move(operands));
    const Value leaf = builder_.data(node.type(), node.origin, expansion_.bits_of_leaf(node, numbers_), {}, nullptr);
    const auto number = expansion_.numbers.find(&node);
    instance_.leaves.emplace_back(leaf, number == expansion_.numbers.end() ? -1 : number->second);
    return leaf;
  }

  const Expansion& expansion_;
  const double* const numbers_;
  const Location& line_;
  Instance instance_;
};

}  // namespace

std::shared_ptr<const Expansion> Expansion::create(Values inputs, std::vector<Product> products,
                                                   const std::vector<NodePtr>& effects,
                                                   const std::vector<double>& probes) {
  static uint64_t count = 0;
  auto made = std::make_shared<Expansion>(Expansion{++count, std::move(inputs), std::move(products)});
  Values values;
  for (const Product& product : made->products) values.push_back(product.value);
  const std::vector<NodePtr> nodes = collect_region(values, effects, 0).nodes;

  std::set<int> used;
  for (const NodePtr& node : nodes) {
    made->has_effects |= node->has_effects;
    made->needs_host |= has_side_effect(*node) || is_or_holds(*node, [](const Node& inner) {
                          return inner.op == Op::Call || inner.op == Op::While;
                        });
    if (node->op != Op::Data) continue;
    if (node->payload) return nullptr;
    const DType dtype = node->type().dtype;
    const auto probe = std::ranges::find(probes, number_of(node->attributes.number, dtype));
    if (probe == probes.end()) continue;
    if (!is_float(dtype) && dtype != DType::Int64) return nullptr;
    used.insert(made->numbers[node.get()] = static_cast<int>(probe - probes.begin()));
  }
  if (used.size() < probes.size()) return nullptr;

  const auto last =
      std::find_if(nodes.rbegin(), nodes.rend(), [](const NodePtr& node) { return is_or_holds(*node, can_fail); });
  made->fallible.nodes.assign(nodes.begin(), last.base());
  made->rest.nodes.assign(last.base(), nodes.end());
  return made;
}

Bits Expansion::bits_of_leaf(const Node& leaf, const double* given) const {
  const auto number = numbers.find(&leaf);
  return number == numbers.end() ? leaf.attributes.number : bits_of(given[number->second], leaf.type().dtype);
}

Instance instantiate(const Expansion& expansion, const Values& operands, const double* numbers, const Location& line,
                     bool commits) {
  return Instantiator(expansion, numbers, line).copy(operands, commits);
}

NodePtr commit_node() { return Builder().effect(Op::Call, {}, {}, {.name = kCommit}, nullptr); }

}  // namespace tx::device
