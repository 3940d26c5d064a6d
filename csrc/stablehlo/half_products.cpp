#include "stablehlo/half_products.h"

#include "ir/aten_arguments.h"

namespace tx::stablehlo {

HalfProducts::HalfProducts(const Region& region) {
  ValueMap<int> narrow_uses;
  for (const NodePtr& node : region.nodes) {
    if (node->op != Op::Dot && !is_convolution(*node)) continue;
    Values narrow;
    for (const Value& operand : node->operands) {
      if (operand.op() != Op::Convert || operand.node->depth != node->depth) break;
      const DType dtype = operand.operand(0).dtype();
      if ((dtype != DType::Float16 && dtype != DType::BFloat16) || (!narrow.empty() && narrow[0].dtype() != dtype))
        break;
      narrow.push_back(operand.operand(0));
    }
    if (narrow.size() < node->operands.size()) continue;
    for (const Value& operand : node->operands) ++narrow_uses[operand];
    narrow_[node.get()] = std::move(narrow);
  }
  if (narrow_.empty()) return;
  const ValueMap<int> uses = count_uses(region);
  for (const auto& [value, count] : narrow_uses) {
    if (uses.at(value) == count) unread_.insert(value.node.get());
  }
}

const Values& HalfProducts::operands_of(const Node& node) const {
  const auto found = narrow_.find(&node);
  return found == narrow_.end() ? node.operands : found->second;
}

}  // namespace tx::stablehlo
