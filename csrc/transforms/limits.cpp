#include "transforms/limits.h"

#include <algorithm>

#include "ir/type_rules.h"

namespace tx {
namespace {

constexpr int kSearchDepth = 12;  // from a reduction down to the window that ends its terms

// The dimension of a view's operand that has the same index as `dim` of the view, or -1.
int64_t source_dim(const Node& view, int64_t dim) {
  const Shape &shape = view.type().shape, &source = view.operands[0].shape();
  switch (view.op) {
    case Op::Copy: return dim;
    case Op::Transpose: return view.as<attr::Transpose>().dims[dim];
    case Op::Reshape: return same_dim(shape, dim, source);
    case Op::Broadcast: {
      const auto found = std::ranges::find(view.as<attr::Broadcast>().dims, dim);
      return found == view.as<attr::Broadcast>().dims.end() ? -1 : found - view.as<attr::Broadcast>().dims.begin();
    }
    case Op::Slice: return view.as<attr::Slice>().starts[dim] == 0 && view.as<attr::Slice>().steps[dim] == 1 ? dim : -1;
    case Op::DynamicSlice: return shape[dim] == source[dim] ? dim : -1;
    case Op::Reverse: return contains(view.as<attr::Reverse>().dims, dim) ? -1 : dim;
    default: return -1;
  }
}

// The length from which `value` is `bits` along `dim`, or null.
Value constant_from(const Value& value, int64_t dim, Bits bits, int depth = 0) {
  const Node& node = *value.node;
  if (depth > kSearchDepth || node.operands.empty()) return {};
  const auto of_operand = [&](size_t k, int64_t along) {
    return along < 0 ? Value{} : constant_from(node.operands[k], along, bits, depth + 1);
  };
  if (node.op == Op::Window) {
    if (uniform_constant(node.operands[1]) != bits) return {};
    return contains(node.as<attr::Window>().dims, dim) ? lengths_of(node)[dim] : of_operand(0, dim);
  }
  // Both factors must be 0, since 0 times an infinity is not.
  if (node.op == Op::Mul && bits == 0) {
    const Value length = of_operand(0, dim);
    return length == of_operand(1, dim) ? length : Value{};
  }
  if ((node.op == Op::Abs || node.op == Op::Convert) && bits == 0) return of_operand(0, dim);
  return kind_of(node.op) == OpKind::View || node.op == Op::Copy ? of_operand(0, source_dim(node, dim)) : Value{};
}

bool is_defined_before(const Value& limit, const Node& node) {
  return limit.node->stamp < node.stamp && limit.node->depth <= node.depth;
}

// Whether the node's kernel can stop early.
bool can_be_limited(Op op) {
  const OpKind kind = kind_of(op);
  return kind == OpKind::Generator || kind == OpKind::View || kind == OpKind::Cheap || kind == OpKind::Costly ||
         op == Op::Reduce || op == Op::Cumulative || op == Op::Copy;
}

void drop_if_all_null(Limits& limits) {
  if (std::ranges::none_of(limits, [](const Value& limit) { return bool(limit.node); })) limits.clear();
}

const Limits& find_or_none(const std::unordered_map<const Node*, Limits>& table, const Node& node) {
  static const Limits none;
  const auto found = table.find(&node);
  return found == table.end() ? none : found->second;
}

}  // namespace

int64_t same_dim(const Shape& from, int64_t dim, const Shape& to) {
  if (from[dim] == 1) return -1;
  const Size outer = product(Shape(from.begin(), from.begin() + dim));
  Size covered = 1;
  for (int64_t candidate = 0; candidate < std::ssize(to); covered *= to[candidate++]) {
    if (covered == outer && to[candidate] == from[dim]) return candidate;
  }
  return -1;
}

Limits lengths_of(const Node& window) {
  const Ints& dims = limited_dims_of(window);
  Limits lengths(window.type().rank());
  for (size_t k = 0; k < dims.size(); ++k) lengths[dims[k]] = window.operands[window.operands.size() - dims.size() + k];
  return lengths;
}

Limits after_reshape(const Limits& limits, const Shape& from, const Shape& to) {
  Limits moved(to.size());
  for (int64_t dim = 0; dim < std::ssize(limits); ++dim) {
    if (const int64_t same = same_dim(from, dim, to); same >= 0) moved[same] = limits[dim];
  }
  return moved;
}

LimitAnalysis::LimitAnalysis(const Computation& computation) {
  bool has_windows = false;
  for_each_node(computation.body,
                [&](const NodePtr& node) { has_windows |= node->op == Op::Window || node->op == Op::UpdateWindow; });
  if (has_windows) visit(computation.body);
}

const Limits& LimitAnalysis::of(const Node& node) const { return find_or_none(results_, node); }
const Limits& LimitAnalysis::of_terms(const Node& reduction) const { return find_or_none(terms_, reduction); }

// Readers come before what they read, so what is needed of a node is complete when it is reached.
void LimitAnalysis::visit(const Region& region) {
  for (const Value& result : region.results) need(result, {});
  for (auto node = region.nodes.rbegin(); node != region.nodes.rend(); ++node) {
    Limits limits = of(**node);
    limits.resize((*node)->types.size() == 1 ? (*node)->type().rank() : 0);
    pass_to_operands(**node, limits);
    for (const Region& inner : (*node)->regions) visit(inner);
  }
}

void LimitAnalysis::pass_to_operands(const Node& node, const Limits& limits) {
  const Values& operands = node.operands;
  // What a loop or a cond captures is needed only as far as its regions read it.
  const size_t count = node.op == Op::While ? node.arguments.size() : node.op == Op::Cond ? 1 : operands.size();
  std::vector<Limits> needed(count);
  if (is_elementwise(node.op) || node.op == Op::Cumulative) {
    std::ranges::fill(needed, limits);
  } else if (node.op == Op::Window) {
    const Ints& dims = node.as<attr::Window>().dims;
    needed[0] = limits;
    for (size_t k = 0; k < dims.size(); ++k) {
      const bool is_prefix = uniform_constant(operands[2 + k]) == 0 && node.as<attr::Window>().steps[k] == 1;
      needed[0][dims[k]] = is_prefix ? lengths_of(node)[dims[k]] : Value{};
    }
  } else if (node.op == Op::UpdateWindow) {
    needed[1] = lengths_of(node);
  } else if (node.op == Op::Reduce) {
    const Ints& dims = node.as<attr::Reduce>().dims;
    Limits terms(operands[0].type().rank());
    const Bits identity = identity_of(node.as<attr::Reduce>().combiner, node.type().dtype);
    for (const int64_t dim : dims) terms[dim] = constant_from(operands[0], dim, identity);
    needed[0] = terms;
    for (int64_t dim = 0, kept = 0; dim < std::ssize(terms); ++dim) {
      if (!contains(dims, dim)) needed[0][dim] = limits[kept++];
    }
    drop_if_all_null(terms);
    terms_[&node] = std::move(terms);
  } else if (node.op == Op::Gather) {
    std::fill(needed.begin() + 1, needed.end(), Limits(limits.begin(), limits.begin() + operands[1].type().rank()));
  } else if (kind_of(node.op) == OpKind::View || node.op == Op::Copy) {
    needed[0].resize(operands[0].type().rank());
    for (int64_t dim = 0; dim < std::ssize(limits); ++dim) {
      if (const int64_t source = source_dim(node, dim); source >= 0) needed[0][source] = limits[dim];
    }
  }
  for (size_t k = 0; k < count; ++k) need(operands[k], std::move(needed[k]));
}

void LimitAnalysis::need(const Value& value, Limits limits) {
  const Node& node = *value.node;
  if (!can_be_limited(node.op)) return;
  const auto [entry, is_first] = results_.emplace(&node, limits);
  Limits& joined = entry->second;
  for (size_t dim = 0; dim < joined.size(); ++dim) {
    const bool agrees = dim < limits.size() && limits[dim] == joined[dim];
    if (!agrees || (joined[dim].node && (!is_defined_before(joined[dim], node) || value.shape()[dim] == 1))) {
      joined[dim] = {};
    }
  }
  drop_if_all_null(joined);
}

}  // namespace tx
