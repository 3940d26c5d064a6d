#include "ir/rewriter.h"
#include "transforms/passes.h"

namespace tx {
namespace {

class Resolver : public Rewriter {
 public:
  explicit Resolver(const std::string& backend) : backend_(backend) {}

 private:
  Value rewrite(const Node& node, Values operands) override {
    return node.op == Op::Shard && backend_ != "xla" ? operands[0] : Rewriter::rewrite(node, std::move(operands));
  }

  Values rewrite_composite(const Node& node) override {
    return inline_composite(node, node.attributes.texts[kBackend] == backend_ ? node.regions.back() : node.regions[0]);
  }

  const std::string& backend_;
};

}  // namespace

Computation resolve_composites(const Computation& computation, const std::string& backend) {
  return Resolver(backend).run(computation);
}

}  // namespace tx
