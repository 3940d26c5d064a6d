#include "device/expansion.h"

#include <set>

#include "ir/rewriter.h"

namespace tx::device {
namespace {

class Instantiator : public Rewriter {
 public:
  Instantiator(const Expansion& expansion, const double* numbers, const Location& line)
      : expansion_(expansion), numbers_(numbers), line_(line) {}

  Instance copy(const Values& operands) {
    for (size_t k = 0; k < operands.size(); ++k) replacements_.emplace(expansion_.inputs[k], operands[k]);
    rewrite_nodes(expansion_.body);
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
  made->body = collect_region(values, effects, 0);

  std::set<int> used;
  for (const NodePtr& node : made->body.nodes) {
    made->has_effects |= node->has_effects;
    made->needs_host |= has_side_effect(*node) || is_or_holds(*node, [](const Node& inner) {
                          return inner.op == Op::Call || inner.op == Op::While;
                        });
    if (node->op != Op::Data) continue;
    if (node->payload) return nullptr;
    const DType dtype = node->type().dtype;
    const auto probe = std::ranges::find(probes, number_of(node->as<attr::Data>().bits, dtype));
    if (probe == probes.end()) continue;
    if (!is_float(dtype) && dtype != DType::Int64) return nullptr;
    used.insert(made->numbers[node.get()] = static_cast<int>(probe - probes.begin()));
  }
  return used.size() < probes.size() ? nullptr : made;
}

Bits Expansion::bits_of_leaf(const Node& leaf, const double* given) const {
  const auto number = numbers.find(&leaf);
  return number == numbers.end() ? leaf.as<attr::Data>().bits : bits_of(given[number->second], leaf.type().dtype);
}

Instance instantiate(const Expansion& expansion, const Values& operands, const double* numbers, const Location& line) {
  return Instantiator(expansion, numbers, line).copy(operands);
}

}  // namespace tx::device
