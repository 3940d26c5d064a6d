#include "ir/verifier.h"

#include "ir/type_rules.h"
#include "support/error.h"

namespace tx {
namespace {

const Type kFlag{DType::Bool, {}};

class ScopeChecker {
 public:
  void check(const Region& region, const Values& arguments, int depth) {
    TX_ASSERT(region.depth == depth, "a region is at the wrong depth");
    for (const Value& argument : arguments) visible_.insert(argument.node.get());
    for (const NodePtr& node : region.nodes) {
      check(*node, depth);
      visible_.insert(node.get());
    }
    require_visible(region.results);
    for (const NodePtr& node : region.nodes) visible_.erase(node.get());
    for (const Value& argument : arguments) visible_.erase(argument.node.get());
  }

 private:
  void check(const Node& node, int depth) {
    TX_ASSERT(node.depth == depth, name_of(node.op), " is outside its region");
    TX_ASSERT(node.op != Op::Data, "a data leaf was not lowered");
    TX_ASSERT(node.op != Op::Parameter || visible_.contains(&node), "an undeclared parameter");
    require_visible(node.operands);
    if (kind_of(node.op) == OpKind::Control || kind_of(node.op) == OpKind::Effect) {
      verify_signature(node);
    } else {
      TX_ASSERT(node.type() == infer_type(node.op, node.operands, node.attributes), name_of(node.op),
                " has the wrong type");
    }
    for (const Region& inner : node.regions) check(inner, node.arguments, depth + 1);
  }

  void require_visible(const Values& values) const {
    for (const Value& value : values) {
      TX_ASSERT(visible_.contains(value.node.get()), name_of(value.op()), " is used outside its scope");
    }
  }

  std::unordered_set<const Node*> visible_;
};

}  // namespace

void verify_signature(const Node& node) {
  std::vector<Type> operands = types_of(node.operands);
  if (node.op == Op::While) {
    operands.resize(node.arguments.size());
    TX_ASSERT(operands == node.types && types_of(node.arguments) == node.types &&
                  types_of(node.regions[1].results) == node.types,
              "a loop's initial values, arguments and results differ in type");
    TX_ASSERT(types_of(node.regions[0].results) == std::vector{kFlag}, "a loop's cond must give one bool");
  } else if (node.op == Op::Cond) {
    TX_ASSERT(operands[0] == kFlag, "a cond's predicate must be one bool");
    for (const Region& branch : node.regions) {
      TX_ASSERT(types_of(branch.results) == node.types, "a cond's branches differ in type");
    }
  } else if (node.op == Op::Composite) {
    TX_ASSERT(operands == types_of(node.arguments), "a composite reads something other than its operands");
    for (const Region& body : node.regions)
      TX_ASSERT(types_of(body.results) == node.types, "a lowering has other types");
  } else if (node.op == Op::Check) {
    TX_ASSERT((operands == std::vector{kFlag, Type{DType::Int64, {}}}), "a check takes a bool and an int64");
  }
}

void verify(const Computation& computation) {
  ScopeChecker().check(computation.body, computation.parameters, 0);
  for (size_t k = 0; k < computation.written.size(); ++k) {
    TX_ASSERT(computation.body.results[computation.output_count() + k].type() ==
                  computation.parameters[computation.written[k]].type(),
              "a written parameter changes type");
  }
}

}  // namespace tx
