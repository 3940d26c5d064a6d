#include "stablehlo/loop_work.h"

#include <algorithm>

#include "ir/counted_loop.h"

namespace tx::stablehlo {
namespace {

constexpr double kWorkPerNode = 20;
constexpr double kWorkPerCall = 1 << 17;
constexpr double kAssumedSteps = 30;
constexpr double kTermsPerElement = 16;  // of a product, which takes about as long as one element of another op

// `around` is for the loops that enclose this one.
CountedWork with_steps_of(const Node& loop, size_t counter, CountedWork around) {
  const Value &lower = loop.operands[counter], upper = CountedLoop::of(loop)->end;
  Ints ids;
  for (const NodePtr& node : collect_region({lower, upper}, {}, 0).nodes) {
    if (node->op == Op::Parameter && node->type().shape.empty() && is_integer(node->type().dtype)) {
      ids.push_back(node->as<attr::Parameter>().id);
    }
  }
  const std::optional<Bits> first = uniform_constant(lower), last = uniform_constant(upper);
  // A bound that is computed inside a loop usually follows that loop's counter.
  if (!last && upper.node->depth > 0 && !around.factors.empty()) {
    ids.insert(ids.end(), around.factors.back().begin(), around.factors.back().end());
  }
  if (last) {
    around.work *= std::abs(static_cast<double>(*last) - static_cast<double>(first.value_or(0)));
  } else if (ids.empty()) {
    around.work *= kAssumedSteps;
  } else {
    around.factors.push_back(std::move(ids));
  }
  return around;
}

void collect(const Region& region, const CountedWork& around, std::vector<CountedWork>& found) {
  for (const NodePtr& node : region.nodes) {
    const std::optional<size_t> counter = node->op == Op::While ? counter_of(*node) : std::nullopt;
    if (!counter) {
      for (const Region& inner : node->regions) collect(inner, around, found);
      continue;
    }
    const CountedWork steps = with_steps_of(*node, *counter, around);
    found.push_back({steps.work * work_of(*node), steps.factors});
    collect(node->regions[1], steps, found);
  }
}

}  // namespace

std::optional<size_t> counter_of(const Node& loop) {
  const auto counted = CountedLoop::of(loop);
  return counted && !counted->flag.node ? std::optional(counted->position) : std::nullopt;
}

double work_of(const Node& node) {
  double work = node.op == Op::Call ? kWorkPerCall : kWorkPerNode;
  for (const Type& type : node.types) work += node.regions.empty() ? type.usual_elements() : 0;
  if (node.op == Op::Dot) work *= 1 + node.operands[0].shape().back() / kTermsPerElement;
  if (node.op == Op::Reduce) work += node.operands[0].type().elements();
  for (const Region& region : node.regions) {
    for (const NodePtr& inner : region.nodes) work += work_of(*inner) * (inner->op == Op::While ? kAssumedSteps : 1);
  }
  return work;
}

std::vector<CountedWork> counted_work(const Computation& computation) {
  std::vector<CountedWork> found;
  collect(computation.body, {1, {}}, found);
  return found;
}

}  // namespace tx::stablehlo
