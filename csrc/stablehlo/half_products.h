// The graph computes float16 and bfloat16 as float32. An accelerator's matrix units want the narrow operands.
#pragma once

#include "ir/graph.h"

namespace tx::stablehlo {

class HalfProducts {
 public:
  explicit HalfProducts(const Region& region);

  // For a product or a convolution of two widened values, those values. Its result stays float32.
  const Values& operands_of(const Node& node) const;
  // Whether it is a widening that only such ops read.
  bool is_unread(const Node& node) const { return unread_.contains(&node); }

 private:
  std::unordered_map<const Node*, Values> narrow_;
  std::unordered_set<const Node*> unread_;
};

}  // namespace tx::stablehlo
