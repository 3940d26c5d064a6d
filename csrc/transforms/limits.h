// Finds how much of each value is needed. A value has its shape's upper bounds, but where its readers look only at the
// first n elements along a dimension, only those are computed:
//
//   reduce(window(exp(x), 0, length=n))      the sum's terms are 0 from n on, so it stops there, and so does exp
//
// It approximates from above: where it cannot tell, the whole dimension is needed. So no result depends on it.
#pragma once

#include "ir/graph.h"

namespace tx {

// For each dimension, the int64 scalar that says how many elements count. A null one means all.
using Limits = Values;

class LimitAnalysis {
 public:
  explicit LimitAnalysis(const Computation& computation);

  // Of a node's result. Each is defined before the node. Empty if there is none.
  const Limits& of(const Node& node) const;
  // Of a reduction's operand, along the reduced dimensions: the terms beyond change nothing.
  const Limits& of_terms(const Node& reduction) const;

 private:
  void visit(const Region& region);
  void pass_to_operands(const Node& node, const Limits& limits);
  void need(const Value& value, Limits limits);

  std::unordered_map<const Node*, Limits> results_, terms_;
};

// The lengths of a window or of an update of one, by dimension of what is read or written.
Limits lengths_of(const Node& window);

// The dimension of `to` whose index is always that of dimension `dim` of `from`, or -1.
int64_t same_dim(const Shape& from, int64_t dim, const Shape& to);

// The limits of a shape, for another shape of the same elements. One stays where its dimension does.
Limits after_reshape(const Limits& limits, const Shape& from, const Shape& to);

}  // namespace tx
