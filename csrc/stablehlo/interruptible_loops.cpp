#include "stablehlo/interruptible_loops.h"

#include <algorithm>
#include <utility>

#include "ir/rewriter.h"
#include "stablehlo/loop_work.h"

namespace tx::stablehlo {
namespace {

constexpr int64_t kBudget = 1 << 26;  // some tens of milliseconds

class PollAdder : public Rewriter {
 public:
  explicit PollAdder(bool includes_counted) : includes_counted_(includes_counted) {}

 private:
  bool polls(const Node& node) const {
    return is_or_holds(
        node, [&](const Node& inner) { return inner.op == Op::While && (includes_counted_ || !counter_of(inner)); });
  }

  bool will_call(const Node& loop) const {
    return is_or_holds(loop, [&](const Node& inner) {
      return inner.op == Op::Call || (&inner != &loop && inner.op == Op::While && polls(inner));
    });
  }

  Values rewrite_loop(const Node& node) override {
    const Value outer = std::exchange(budget_, {});
    Values results;
    if (polls(node)) {
      Values initial = initial_carries(node);
      initial.push_back(outer.node ? outer : word(kBudget));
      results = take_budget(will_call(node) ? write_steps(node, initial, false) : write_stretches(node, initial));
    } else {
      results = Rewriter::rewrite_loop(node);
      const size_t counter = *counter_of(node);
      const Value steps = builder_.emit(Op::Sub, {results[counter], replacement(node.operands[counter])});
      if (outer.node) budget_ = builder_.emit(Op::Sub, {outer, builder_.emit(Op::Mul, {steps, cost_of_step(node)})});
    }
    if (!outer.node) budget_ = {};
    return results;
  }

  Values rewrite_cond(const Node& node) override {
    const bool has_loops = is_or_holds(node, [](const Node& inner) { return inner.op == Op::While; });
    if (!budget_.node || !has_loops) return Rewriter::rewrite_cond(node);
    const Value before = budget_;
    std::vector<Region> branches;
    for (const Region& branch : node.regions) {
      budget_ = before;
      builder_.open_region();
      rewrite_nodes(branch);
      branches.push_back(builder_.close_region(with_budget(replacements(branch.results))));
    }
    return take_budget(results_of(builder_.cond(replacement(node.operands[0]), branches[0], branches[1])));
  }

  // The budget is the last carry. A stretch ends when that is spent, and any other loop polls then.
  Values write_steps(const Node& node, const Values& initial, bool is_stretch) {
    const Values arguments = arguments_like(initial);
    bind_arguments(node, arguments);

    builder_.open_region();
    budget_ = {};
    rewrite_nodes(node.regions[0]);
    Value goes_on = replacement(node.regions[0].results[0]);
    if (is_stretch) goes_on = builder_.emit(Op::And, {goes_on, builder_.emit(Op::Lt, {word(0), arguments.back()})});
    Region cond = builder_.close_region({goes_on});

    builder_.open_region();
    budget_ = builder_.emit(Op::Sub, {arguments.back(), cost_of_step(node)});
    rewrite_nodes(node.regions[1]);
    if (!is_stretch) poll_if_due();
    Region body = builder_.close_region(with_budget(replacements(node.regions[1].results)));
    return results_of(builder_.loop(initial, arguments, std::move(cond), std::move(body)));
  }

  // A call in the body would keep XLA from compiling the steps as one function, so it goes in a loop around them. The
  // cond then runs once more for each stretch, which only a call could show.
  Values write_stretches(const Node& node, Values initial) {
    initial.push_back(builder_.constant(true, DType::Bool));
    const Values arguments = arguments_like(initial);
    builder_.open_region();
    Region cond = builder_.close_region({arguments.back()});

    builder_.open_region();
    Values next = take_budget(write_steps(node, {arguments.begin(), arguments.end() - 1}, true));
    const Value was_cut_short = poll_if_due();
    next.insert(next.end(), {budget_, was_cut_short});
    Region body = builder_.close_region(next);

    Values results = results_of(builder_.loop(initial, arguments, std::move(cond), std::move(body)));
    results.pop_back();
    return results;
  }

  Value poll_if_due() {
    const Value is_due = builder_.emit(Op::Lt, {budget_, word(1)});
    builder_.open_region();
    builder_.effect(Op::Call, {}, {}, {.handler = kPollHandler, .name = "poll"}, nullptr);
    Region poll = builder_.close_region({});
    builder_.open_region();
    Region nothing = builder_.close_region({});
    builder_.cond(is_due, std::move(poll), std::move(nothing));
    budget_ = builder_.emit(Op::Select, {is_due, word(kBudget), budget_});
    return is_due;
  }

  Value cost_of_step(const Node& loop) { return word(static_cast<int64_t>(std::min<double>(work_of(loop), kBudget))); }

  Values with_budget(Values values) const {
    values.push_back(budget_);
    return values;
  }

  Values take_budget(Values results) {
    budget_ = results.back();
    results.pop_back();
    return results;
  }

  const bool includes_counted_;
  Value budget_;  // the work until the next poll. Null outside the bodies of loops that poll.
};

}  // namespace

Computation make_loops_interruptible(const Computation& computation, bool includes_counted) {
  return PollAdder(includes_counted).run(computation);
}

}  // namespace tx::stablehlo
