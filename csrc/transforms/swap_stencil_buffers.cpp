#include "ir/cost_model.h"
#include "ir/rewriter.h"
#include "transforms/integers.h"
#include "transforms/passes.h"

namespace tx {
namespace {

// Whether the kernel of the new contents would read other elements of the tensor than those that it replaces.
bool reads_neighbours(const Node& update) {
  std::vector<const Node*> pending = {update.operands[1].node.get()};
  std::unordered_set<const Node*> seen;
  while (!pending.empty() && std::ssize(seen) < cost::kMostFusedNodes) {
    const Node& node = *pending.back();
    pending.pop_back();
    if (node.op == Op::Slice && node.operands[0] == update.operands[0] && !is_same_part(node, update)) return true;
    if (!is_elementwise(node.op) || node.depth != update.depth || !seen.insert(&node).second) continue;
    for (const Value& operand : node.operands) pending.push_back(operand.node.get());
  }
  return false;
}

class StencilRewriter : public Rewriter {
  Value rewrite(const Node& node, Values operands) override {
    const Type& type = node.type();
    const auto is_constant = [](const Value& start) { return size_in(start).has_value(); };
    const bool applies = node.op == Op::UpdateSlice && node.depth > 0 && !cost::is_small(type) &&
                         product(node.as<attr::Update>().steps) == 1 &&
                         2 * operands[1].type().usual_elements() > type.usual_elements() &&
                         std::ranges::all_of(starts_of(node), is_constant) && reads_neighbours(node);
    if (!applies) return Rewriter::rewrite(node, std::move(operands));
    attr::Pad box{.shape = type.shape};
    for (int64_t dim = 0; dim < type.rank(); ++dim) {
      box.starts.push_back(
          smaller(larger(*size_in(starts_of(node)[dim]), 0), type.shape[dim] - operands[1].shape()[dim]));
    }
    const Value part =
        builder_.emit<Op::Broadcast>({builder_.constant(1, DType::Bool)}, {.shape = operands[1].shape()});
    const Value is_inside = builder_.emit(Op::Pad, {part, builder_.constant(0, DType::Bool)}, box);
    return builder_.emit(
        Op::Select,
        {is_inside, builder_.emit(Op::Pad, {operands[1], builder_.constant(0, type.dtype)}, box), operands[0]});
  }
};

}  // namespace

Computation swap_stencil_buffers(const Computation& computation) { return StencilRewriter().run(computation); }

}  // namespace tx
