#include "ir/cost_model.h"
#include "ir/rewriter.h"
#include "transforms/lane_analysis.h"
#include "transforms/passes.h"

namespace tx {
namespace {

// The first of two loops becomes the second, for each index n of the lanes' dimension:
//
//   while ...: x = f(x, w)        for n: { y = x[n]; while ...: y = f(y, w[n]); x[n] = y }
//
// A lane keeps its dimension, with extent 1.
class BatchMover : public Rewriter {
 public:
  explicit BatchMover(const Target& target) : least_count_(target.vector_bytes / 2) {}

 private:
  Values rewrite_loop(const Node& node) override {
    if (split_) return rewrite_lane_of_loop(node, {});
    split_ = find_lanes(node, least_count_);
    if (!split_) return Rewriter::rewrite_loop(node);
    outer_depth_ = node.depth;
    const Values results = loop_over_lanes(node);
    split_.reset();
    return results;
  }

  int64_t dim_of(const Value& value) const {
    const auto found = split_->dims.find(value);
    return found == split_->dims.end() ? kShared : found->second;
  }

  Values starts_at_lane(int64_t rank, int64_t dim) {
    Values starts(rank, word(0));
    starts[dim] = lane_;
    return starts;
  }

  Value lane_of(const Value& whole, int64_t dim) {
    if (dim == kShared) return whole;
    attr::DynamicSlice part{.shape = whole.shape(), .in_bounds = {dim}};
    part.shape[dim] = 1;
    Values operands = starts_at_lane(whole.type().rank(), dim);
    operands.insert(operands.begin(), whole);
    return builder_.emit(Op::DynamicSlice, std::move(operands), part);
  }

  Value with_lane(const Value& whole, int64_t dim, const Value& part) {
    Values operands = starts_at_lane(whole.type().rank(), dim);
    operands.insert(operands.begin(), {whole, part});
    return builder_.emit<Op::UpdateSlice>(std::move(operands),
                                          {.steps = Ints(whole.type().rank(), 1), .in_bounds = {dim}});
  }

  // The replacement of an operand, as one lane sees it.
  Value lane_value(const Value& old, int64_t dim) {
    if (old.node->depth > outer_depth_ && !split_->whole.contains(old)) return replacement(old);
    const Value part = lane_of(replacement(old), dim);
    // Each step would otherwise read it again, from rows that lie apart.
    const bool is_kept = dim != kShared && old.node->depth <= outer_depth_ && kind_of(old.op()) != OpKind::View &&
                         part.type().usual_elements() > 1 && part.type().usual_elements() <= cost::kStraightVectors;
    return is_kept ? builder_.emit(Op::Copy, {part}) : part;
  }

  Values loop_over_lanes(const Node& node) {
    // What all lanes share is kept for each, as they must not write one element.
    Values initial = {word(0)};
    for (size_t k = 0; k < node.arguments.size(); ++k) {
      const Value& given = replacement(node.operands[k]);
      Shape each = given.shape();
      each.insert(each.begin(), split_->count);
      const bool is_shared = dim_of(node.arguments[k]) == kShared;
      initial.push_back(is_shared ? builder_.emit<Op::Undefined>({}, {.shape = each, .dtype = given.dtype()}) : given);
    }
    const Values arguments = arguments_like(initial);
    lane_ = arguments[0];
    const Value count = word(split_->count);
    builder_.open_region();
    Region cond = builder_.close_region({builder_.emit(Op::Lt, {lane_, count})});

    builder_.open_region();
    const Values finals = rewrite_lane_of_loop(node, {arguments.begin() + 1, arguments.end()});
    Values next = {builder_.emit(Op::Add, {lane_, word(1)})};
    for (size_t k = 0; k < finals.size(); ++k) {
      const int64_t dim = dim_of(node.arguments[k]);
      Shape row = finals[k].shape();
      row.insert(row.begin(), 1);
      next.push_back(split_->whole.contains(node.arguments[k]) ? finals[k]
                     : dim != kShared
                         ? with_lane(arguments[k + 1], dim, finals[k])
                         : with_lane(arguments[k + 1], 0, builder_.emit<Op::Reshape>({finals[k]}, {.shape = row})));
    }
    Region body = builder_.close_region(next);
    Values results = results_of(builder_.loop(initial, arguments, std::move(cond), std::move(body)));
    results.erase(results.begin());
    for (size_t k = 0; k < results.size(); ++k) {
      if (dim_of(node.arguments[k]) == kShared) results[k] = shared_result(results[k], node.types[k]);
    }
    return results;
  }

  // Where lanes stop by themselves, the loop's count and flag are those of the lane that went on longest.
  Value shared_result(const Value& each, const Type& type) {
    if (split_->any && type.shape.empty()) return builder_.emit<Op::Reduce>({each}, {.dims = {0}, .combiner = Op::Max});
    attr::Slice first{
        .shape = each.shape(), .starts = Ints(each.type().rank(), 0), .steps = Ints(each.type().rank(), 1)};
    first.shape[0] = 1;
    return builder_.emit<Op::Reshape>({builder_.emit(Op::Slice, {each}, first)}, {.shape = type.shape});
  }

  // `wholes` are the carries of the loop over lanes, if this is the outermost loop in it.
  Values rewrite_lane_of_loop(const Node& node, const Values& wholes) {
    Values initial;
    for (size_t k = 0; k < node.arguments.size(); ++k) {
      const int64_t dim = dim_of(node.arguments[k]);
      initial.push_back(wholes.empty() || dim == kShared            ? lane_value(node.operands[k], dim)
                        : split_->whole.contains(node.arguments[k]) ? wholes[k]
                                                                    : lane_of(wholes[k], dim));
    }
    const Values arguments = arguments_like(initial);
    bind_arguments(node, arguments);
    Region cond = lane_of_region(node.regions[0], {node.regions[0].results[0]});
    Region body = lane_of_region(node.regions[1], node.arguments);
    return results_of(builder_.loop(initial, arguments, std::move(cond), std::move(body)));
  }

  // Each result has its lanes where the value of `like` has.
  Region lane_of_region(const Region& region, const Values& like) {
    builder_.open_region();
    rewrite_nodes(region);
    Values results;
    for (size_t k = 0; k < like.size(); ++k) {
      const Value& result = region.results[k];
      results.push_back(split_->whole.contains(like[k]) ? replacement(result) : lane_value(result, dim_of(like[k])));
    }
    return builder_.close_region(std::move(results));
  }

  Values rewrite_cond(const Node& node) override {
    if (!split_) return Rewriter::rewrite_cond(node);
    const Values like = results_of(NodePtr(NodePtr(), &node));
    Region on_true = lane_of_region(node.regions[0], like);
    Region on_false = lane_of_region(node.regions[1], like);
    return results_of(builder_.cond(replacement(node.operands[0]), std::move(on_true), std::move(on_false)));
  }

  Value rewrite(const Node& node, Values operands) override {
    // A pointer that owns nothing is enough to look the result up.
    const Value old{NodePtr(NodePtr(), &node)};
    const int64_t dim = split_ ? dim_of(old) : kShared;
    if (dim == kShared || node.type().shape.empty()) return Rewriter::rewrite(node, std::move(operands));
    const bool is_whole = split_->whole.contains(old);
    for (size_t k = is_whole; k < operands.size(); ++k)
      operands[k] = lane_value(node.operands[k], *lanes_of_operand(node, k, dim));
    Attributes attributes = node.attributes;
    Shape* const shape = declared_shape(attributes);
    if (shape) (*shape)[dim] = 1;
    if (is_whole) {
      operands[2 + dim] = lane_;
      if (!contains(in_bounds_of(node), dim)) in_bounds_of(attributes).push_back(dim);
    }
    if (node.op == Op::Iota && node.as<attr::Iota>().dim == dim)
      return builder_.emit<Op::Broadcast>({lane_}, {.shape = *shape});
    return builder_.emit(node.op, std::move(operands), std::move(attributes));
  }

  const int64_t least_count_;
  std::optional<LaneSplit> split_;  // of the loop that is being rewritten
  int outer_depth_ = 0;
  Value lane_;
};

}  // namespace

Computation move_batch_outside(const Computation& computation, const Target& target) {
  bool has_streams = false;
  for_each_node(computation.body, [&](const NodePtr& node) { has_streams |= is_stream(*node); });
  if (has_streams) return computation;
  // Once for the rows of a grid, and once for their elements.
  const Computation by_rows = BatchMover(target).run(computation);
  return BatchMover(target).run(by_rows);
}

}  // namespace tx
