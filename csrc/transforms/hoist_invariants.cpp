#include <algorithm>

#include "ir/rewriter.h"
#include "layout/ops.h"
#include "transforms/passes.h"

namespace tx {
namespace {

class Hoister : public Rewriter {
  Value rewrite(const Node& node, Values operands) override {
    // Outside the loop, it would hold local memory through every step.
    if (kind_of(node.op) == OpKind::Stored && !is_stream(node) && layout::takes_local_memory(node)) {
      return Rewriter::rewrite(node, std::move(operands));
    }
    int needed = 0;
    for (const Value& operand : operands) needed = std::max(needed, operand.node->depth);
    int depth = builder_.depth();
    while (depth > needed && enclosing_[depth - 1]->op == Op::While) --depth;
    return builder_.emit_at(depth, node.op, std::move(operands), node.attributes);
  }
};

}  // namespace

Computation hoist_invariants(const Computation& computation) { return Hoister().run(computation); }

}  // namespace tx
