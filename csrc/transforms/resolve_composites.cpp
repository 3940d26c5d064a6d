#include <utility>

#include "ir/aten_arguments.h"
#include "ir/rewriter.h"
#include "transforms/passes.h"

namespace tx {
namespace {

class Resolver : public Rewriter {
 public:
  Resolver(const std::string& backend, bool is_standalone) : backend_(backend), is_standalone_(is_standalone) {}

 private:
  Value rewrite(const Node& node, Values operands) override {
    return node.op == Op::Shard && backend_ != "xla" ? operands[0] : Rewriter::rewrite(node, std::move(operands));
  }

  // A decomposition is shared by all its uses, so the line of this one is the better name for what it holds.
  Location location_of(const Node& node) const override { return is_standalone_ && use_ ? use_ : node.location; }

  Values rewrite_composite(const Node& node) override {
    const Location outer = std::exchange(use_, location_of(node));
    const Values results = resolved(node);
    use_ = outer;
    return results;
  }

  Values resolved(const Node& node) {
    bool is_lowered = node.as<attr::Composite>().backend == backend_;
    for_each_node(node.regions.back(), [&](const NodePtr& inner) {
      const bool needs_aten = inner->op == Op::Aten && !is_convolution(*inner) && !is_inlined_if_standalone(*inner);
      is_lowered &= !(is_standalone_ && (needs_aten || inner->op == Op::Call));
    });
    return inline_composite(node, is_lowered ? node.regions.back() : node.regions[0]);
  }

  const std::string& backend_;
  const bool is_standalone_;
  Location use_;
};

}  // namespace

Computation resolve_composites(const Computation& computation, const std::string& backend, bool is_standalone) {
  return Resolver(backend, is_standalone).run(computation);
}

}  // namespace tx
