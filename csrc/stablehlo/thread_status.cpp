#include "stablehlo/thread_status.h"

#include "ir/rewriter.h"
#include "stablehlo/op_writer.h"

namespace tx::stablehlo {
namespace {

Values joined(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class StatusThreader : public Rewriter {
 public:
  Computation thread(const Computation& computation) {
    for (const Value& parameter : computation.parameters) replacements_[parameter] = parameter;
    run_number_ = builder_.parameter(kWord, std::ssize(computation.parameters), {});
    status_ = {word(0), word(0)};
    rewrite_nodes(computation.body);
    return {computation.name, joined(computation.parameters, {run_number_}),
            collect_region(joined(replacements(computation.body.results), status_), builder_.take_effects(), 0)};
  }

 private:
  Value is_healthy() { return builder_.emit(Op::Eq, {status_[0], word(0)}); }

  // Takes the status off the end of a loop's or a cond's results.
  Values split_status(const NodePtr& node) {
    Values results = results_of(node);
    status_.assign(results.end() - 2, results.end());
    results.resize(results.size() - 2);
    return results;
  }

  Values rewrite_effect(const Node& node, Values operands) override {
    if (node.op == Op::Check) {
      const Value fails = builder_.emit(Op::And, {builder_.emit(Op::Not, {operands[0]}), is_healthy()});
      status_ = {builder_.emit(Op::Select, {fails, word(node.as<attr::Effect>().handler + 1), status_[0]}),
                 builder_.emit(Op::Select, {fails, operands[1], status_[1]})};
      return {};
    }
    std::vector<Type> types = node.types;
    types.insert(types.begin(), kWord);
    Values results = results_of(builder_.effect(Op::Call, joined({run_number_, status_[0]}, operands), types,
                                                node.as<attr::Effect>(), nullptr));
    status_[0] = results[0];
    results.erase(results.begin());
    return results;
  }

  Values rewrite_cond(const Node& node) override {
    if (!node.has_effects) return Rewriter::rewrite_cond(node);
    const Values before = status_;
    std::vector<Region> branches;
    for (const Region& branch : node.regions) {
      status_ = before;
      builder_.open_region();
      rewrite_nodes(branch);
      branches.push_back(builder_.close_region(joined(replacements(branch.results), status_)));
    }
    return split_status(builder_.cond(replacement(node.operands[0]), branches[0], branches[1]));
  }

  // A cond region cannot hand on a status. One that has effects runs before the loop and at the end of each step.
  Values rewrite_loop(const Node& node) override {
    // A loop without effects may be endless just because it starts from what a failed check let through.
    if (!node.has_effects && uniform_constant(status_[0])) return Rewriter::rewrite_loop(node);
    const Values before = status_;
    const bool is_rotated = node.regions[0].has_effects();
    Values initial = initial_carries(node);
    if (is_rotated) initial.push_back(evaluate_cond(node, initial));
    initial = joined(initial, status_);
    const Values arguments = arguments_like(initial);
    const Values carried_status(arguments.end() - 2, arguments.end());

    builder_.open_region();
    status_ = carried_status;
    const Value goes_on = is_rotated ? arguments[node.arguments.size()] : evaluate_cond(node, arguments);
    Region cond = builder_.close_region({builder_.emit(Op::And, {goes_on, is_healthy()})});

    builder_.open_region();
    bind_arguments(node, arguments);
    rewrite_nodes(node.regions[1]);
    Values next = replacements(node.regions[1].results);
    if (is_rotated) next.push_back(evaluate_cond(node, next));
    Region body = builder_.close_region(joined(next, status_));

    Values results = split_status(builder_.loop(initial, arguments, std::move(cond), std::move(body)));
    results.resize(node.arguments.size());
    if (!node.has_effects) status_ = before;  // a branch around it hands on none
    return results;
  }

  Value evaluate_cond(const Node& loop, const Values& carries) {
    const Region& cond = loop.regions[0];
    for_each_node(cond, [&](const NodePtr& node) {
      for (const Value& result : results_of(node)) replacements_.erase(result);
    });
    bind_arguments(loop, carries);
    rewrite_nodes(cond);
    return replacement(cond.results[0]);
  }

  Value run_number_;
  Values status_;  // the code and the detail
};

}  // namespace

Computation thread_status(const Computation& computation) { return StatusThreader().thread(computation); }

}  // namespace tx::stablehlo
