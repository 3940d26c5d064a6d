#include <algorithm>

#include "ir/rewriter.h"
#include "layout/ops.h"
#include "transforms/passes.h"

namespace tx {
namespace {

// How many neighbours along the last dimension are neighbours in memory.
int64_t contiguous_run(const layout::Arrangement& arrangement, const Shape& shape) {
  const Ints origin(layout::with_rank_two(shape).size(), 0);
  const layout::IndexMap::Run run = arrangement.map(shape).run_along(origin, std::ssize(origin) - 1);
  return run.stride == 1 ? run.length : 1;
}

class ViewMaterialiser : public Rewriter {
 public:
  ViewMaterialiser(const Computation& computation, const Target& target) : target_(target) {
    for_each_node(computation.body, [&](const NodePtr& node) {
      if (node->op != Op::While) return;
      for_each_node(node->regions[1], [&](const NodePtr& reader) {
        // A step that picks a row reads too little to pay for a copy, and a product packs its own operands.
        if (!is_elementwise(reader->op) && reader->op != Op::Reduce && reader->op != Op::Broadcast) return;
        for (const Value& operand : reader->operands) {
          if (operand.node->depth <= node->depth) read_at_every_step_.insert(operand.node.get());
        }
      });
    });
  }

 private:
  Value rewrite(const Node& node, Values operands) override {
    const bool moves = node.op == Op::ViewLayout && read_at_every_step_.contains(&node) && gains_vectors(node);
    return builder_.emit(moves ? Op::ToLayout : node.op, std::move(operands), node.attributes);
  }

  bool gains_vectors(const Node& view) const {
    const Type& type = view.type();
    if (type.layout->memory == MemorySpace::Local || layout::is_streamed(view.operands[0])) return false;
    const int64_t lanes = std::min(layout::with_rank_two(type.shape).back(),
                                   int64_t{std::max(target_.vector_bytes / size_of(type.dtype), 1)});
    return contiguous_run(layout::recorded_arrangement(view.operands[0]), type.shape) < lanes &&
           contiguous_run({type.layout}, type.shape) >= lanes;
  }

  const Target target_;
  std::unordered_set<const Node*> read_at_every_step_;
};

}  // namespace

Computation materialise_views(const Computation& computation, const Target& target) {
  return ViewMaterialiser(computation, target).run(computation);
}

}  // namespace tx
