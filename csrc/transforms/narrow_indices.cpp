#include <algorithm>
#include <map>

#include "ir/cost_model.h"
#include "ir/rewriter.h"
#include "transforms/passes.h"

namespace tx {
namespace {

// Whether each element is read from memory, rather than counted or repeated.
bool is_read(const Value& index, int depth = 0) {
  constexpr int kSearchDepth = 4;
  const OpKind kind = kind_of(index.op());
  if (kind == OpKind::Generator || index.op() == Op::Broadcast || depth > kSearchDepth) return false;
  if (kind != OpKind::View && !is_elementwise(index.op())) return true;
  return std::ranges::any_of(index.node->operands,
                             [&](const Value& x) { return !x.shape().empty() && is_read(x, depth + 1); });
}

class IndexNarrower : public Rewriter {
  Value rewrite(const Node& node, Values operands) override {
    if (node.op != Op::Gather && node.op != Op::Scatter) return Rewriter::rewrite(node, std::move(operands));
    const Ints& dims = node.op == Op::Gather ? node.as<attr::Gather>().dims : node.as<attr::Scatter>().dims;
    Attributes attributes = node.attributes;
    for (size_t k = 0; k < dims.size(); ++k) {
      Value& index = operands[operands.size() - dims.size() + k];
      const Size& extent = operands[0].shape()[dims[k]];
      if (!is_worth_narrowing(index, extent)) continue;
      index = builder_.emit<Op::Convert>({narrowed(index, extent)}, {DType::Int64});
      in_bounds_of(attributes).push_back(dims[k]);
    }
    return builder_.emit(node.op, std::move(operands), std::move(attributes));
  }

  bool is_worth_narrowing(const Value& index, const Size& extent) const {
    const int depth = index.node->depth;
    return depth < builder_.depth() && enclosing_[depth]->op == Op::While && !extent.is_symbolic() &&
           extent <= INT32_MAX && index.type().usual_bytes() >= cost::kSecondCacheBytes / 4 && is_read(index);
  }

  // Clamped, and in the region of the index.
  Value narrowed(const Value& index, int64_t extent) {
    Value& known = narrowed_[index][extent];
    if (known.node) return known;
    const auto emit = [&](Op op, Values operands, Attributes attributes = {}) {
      return builder_.emit_at(index.node->depth, op, std::move(operands), std::move(attributes));
    };
    const auto filled = [&](int64_t number) {
      return emit(Op::Broadcast, {emit(Op::Constant, {}, attr::Constant{DType::Int64, number})},
                  attr::Broadcast{index.shape()});
    };
    const Value clamped = emit(Op::Min, {emit(Op::Max, {index, filled(0)}), filled(extent - 1)});
    return known = emit(Op::Copy, {emit(Op::Convert, {clamped}, attr::Convert{DType::Int32})});
  }

  ValueMap<std::map<int64_t, Value>> narrowed_;
};

}  // namespace

Computation narrow_indices(const Computation& computation) { return IndexNarrower().run(computation); }

}  // namespace tx
