#include "ir/composites.h"

#include "ir/rewriter.h"

namespace tx {
namespace {

class BodyCopier : public Rewriter {
 public:
  Region copy(const Computation& body, const Values& arguments, int outer_depth) {
    for (int depth = 0; depth <= outer_depth; ++depth) builder_.open_region();
    for (size_t k = 0; k < arguments.size(); ++k) replacements_[body.parameters.at(k)] = arguments[k];
    rewrite_nodes(body.body);
    return builder_.close_region(replacements(body.body.results));
  }
};

}  // namespace

Values apply_composite(Builder& builder, Values operands, attr::Composite attributes,
                       const std::vector<Computation>& bodies) {
  Values arguments;
  for (const Value& operand : operands) arguments.push_back(builder.argument(operand.type(), builder.depth()));
  std::vector<Region> regions;
  for (const Computation& body : bodies) regions.push_back(BodyCopier().copy(body, arguments, builder.depth()));
  return results_of(builder.composite(std::move(operands), std::move(attributes), arguments, std::move(regions)));
}

}  // namespace tx
