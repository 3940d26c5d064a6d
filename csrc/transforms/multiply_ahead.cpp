#include "ir/cost_model.h"
#include "ir/rewriter.h"
#include "transforms/integers.h"
#include "transforms/passes.h"

namespace tx {
namespace {

// xs[i] @ w, where only i changes, and by one at each step.
struct RowProduct {
  const Node *product, *slice;
  int64_t dim;
  bool is_turned;  // w @ xs[i], for a vector
  bool is_falling;
  Size steps;  // that one product serves
};

// The loop carries the products of some steps, and the index of the first. A step that finds its own missing makes
// those of the next ones.
class ProductBatcher : public Rewriter {
  Values rewrite_loop(const Node& node) override {
    const std::vector<RowProduct> products = find_products(node);
    if (products.empty()) return Rewriter::rewrite_loop(node);
    Values initial = initial_carries(node);
    for (const RowProduct& found : products) {
      initial.push_back(builder_.emit<Op::Undefined>(
          {}, {.shape = {found.steps, found.product->type().elements()}, .dtype = found.product->type().dtype}));
      initial.push_back(word(-found.steps));
    }
    const Values arguments = arguments_like(initial);
    bind_arguments(node, arguments);
    Region cond = rewrite_region(node, node.regions[0], node.regions[0].results);
    for (size_t k = 0, at = node.arguments.size(); k < products.size(); ++k, at += 2) {
      ahead_[products[k].product] = {products[k], {arguments[at], arguments[at + 1]}};
    }
    enclosing_.push_back(&node);
    builder_.open_region();
    rewrite_nodes(node.regions[1]);
    enclosing_.pop_back();
    Values next = replacements(node.regions[1].results);
    for (const RowProduct& found : products)
      std::ranges::copy(ahead_.at(found.product).second, std::back_inserter(next));
    Region body = builder_.close_region(std::move(next));
    Values results = results_of(builder_.loop(initial, arguments, std::move(cond), std::move(body)));
    results.resize(node.arguments.size());
    return results;
  }

  std::vector<RowProduct> find_products(const Node& loop) {
    std::vector<RowProduct> products;
    const auto counted = CountedLoop::of(loop);
    for (const NodePtr& node : counted ? loop.regions[1].nodes : std::vector<NodePtr>{}) {
      if (node->op != Op::Dot || node->type().rank() != 2 || !is_float(node->type().dtype)) continue;
      const bool is_turned = node->operands[0].node->depth <= loop.depth && node->type().shape[1] == 1;
      const Value &weights = node->operands[!is_turned], *rows = &node->operands[is_turned];
      // A product with more rows already uses each weight several times, and a small one is no work.
      const int64_t count = is_turned ? 1 : rows->shape()[0].usual();
      if (weights.node->depth > loop.depth || count >= cost::kChains ||
          weights.type().usual_bytes() < cost::kFirstCacheBytes)
        continue;
      while (rows->op() == Op::Reshape) rows = &rows->operand(0);
      if (rows->op() != Op::DynamicSlice || rows->operand(0).node->depth > loop.depth) continue;
      if (auto found = along_one_dim(*rows->node, loop, *counted)) {
        const int64_t room =
            cost::kSecondCacheBytes / 4 / std::max(node->type().usual_bytes(), rows->type().usual_bytes());
        const int64_t most = std::min(room, cost::kThinExtent / count);
        const Size steps = smaller(most, rows->operand(0).shape()[found->first]);
        if (std::min(most, steps.usual()) >= cost::kChains)
          products.push_back({node.get(), rows->node.get(), found->first, is_turned, found->second, steps});
      }
    }
    return products;
  }

  // The dimension along which the slice moves, and whether it moves down.
  std::optional<std::pair<int64_t, bool>> along_one_dim(const Node& slice, const Node& loop,
                                                        const CountedLoop& counted) {
    std::optional<std::pair<int64_t, bool>> found;
    for (int64_t dim = 0; dim < slice.type().rank(); ++dim) {
      const Value& start = starts_of(slice)[dim];
      if (start.node->depth <= loop.depth) continue;
      const int64_t slope = integers_.of(start).factor_of(integers_.of(counted.counter).terms.begin()->first);
      const Affine rest = integers_.of(start) - integers_.of(counted.counter) * slope;
      const auto is_fixed = [&](const auto& term) { return integers_.value_of(term.first).node->depth <= loop.depth; };
      if (found || std::abs(slope) != 1 || !std::ranges::all_of(rest.terms, is_fixed) || slice.type().shape[dim] != 1 ||
          !contains(slice.as<attr::DynamicSlice>().in_bounds, dim)) {
        return std::nullopt;
      }
      found = {dim, slope < 0};
    }
    return found;
  }

  Value rewrite(const Node& node, Values operands) override {
    const auto entry = ahead_.find(&node);
    if (entry == ahead_.end()) return Rewriter::rewrite(node, std::move(operands));
    auto& [found, carries] = entry->second;
    const Value index = replacement(starts_of(*found.slice)[found.dim]),
                offset = builder_.emit(Op::Sub, {index, carries[1]});
    const Value is_there = builder_.emit(
        Op::And, {builder_.emit(Op::Le, {word(0), offset}), builder_.emit(Op::Lt, {offset, word(found.steps)})});
    // Laid out by rows here, as nothing is hoisted from a branch.
    Value weights = operands[!found.is_turned];
    if (found.is_turned) weights = builder_.emit<Op::Transpose>({weights}, {.dims = {1, 0}});
    weights = builder_.emit(Op::Copy, {weights});
    builder_.open_region();
    Region kept = builder_.close_region(carries);
    builder_.open_region();
    Region made = builder_.close_region(products_from(index, found, weights));
    carries = results_of(builder_.cond(is_there, std::move(kept), std::move(made)));
    const Value row = builder_.emit<Op::DynamicSlice>(
        {carries[0], builder_.emit(Op::Sub, {index, carries[1]}), word(0)}, {.shape = {1, node.type().elements()}});
    return builder_.emit<Op::Reshape>({row}, {.shape = node.type().shape});
  }

  Values products_from(const Value& index, const RowProduct& found, const Value& weights) {
    const Node& slice = *found.slice;
    const Value wanted = builder_.emit(Op::Sub, {index, word(found.is_falling ? found.steps - 1 : Size())});
    const Value first = builder_.emit(
        Op::Min, {builder_.emit(Op::Max, {wanted, word(0)}), word(slice.operands[0].shape()[found.dim] - found.steps)});
    Values operands = replacements(slice.operands);
    operands[1 + found.dim] = first;
    attr::DynamicSlice block = slice.as<attr::DynamicSlice>();
    block.shape[found.dim] = found.steps;
    Ints order = count_up(slice.type().rank());
    std::rotate(order.begin(), order.begin() + found.dim, order.begin() + found.dim + 1);
    const Value rows =
        builder_.emit<Op::Transpose>({builder_.emit(Op::DynamicSlice, std::move(operands), block)}, {.dims = order});
    const Size depth = weights.shape()[0];
    const Value all = builder_.emit(
        Op::Dot, {builder_.emit<Op::Reshape>({rows}, {.shape = {rows.type().elements() / depth, depth}}), weights});
    return {builder_.emit<Op::Reshape>({all}, {.shape = {found.steps, found.product->type().elements()}}), first};
  }

  Integers integers_;
  std::unordered_map<const Node*, std::pair<RowProduct, Values>> ahead_;  // with the two carries, as they are now
};

}  // namespace

Computation multiply_ahead(const Computation& computation) { return ProductBatcher().run(computation); }

}  // namespace tx
