#include "ir/rewriter.h"
#include "transforms/passes.h"

namespace tx {
namespace {

// Whether its parts can be had without storing it.
bool is_in_parts(const Value& value) {
  switch (value.op()) {
    case Op::Complex:
    case Op::Constant: return true;
    case Op::Select: return true;
    case Op::Broadcast:
    case Op::Reshape:
    case Op::Transpose:
    case Op::Reverse:
    case Op::Slice:
    case Op::DynamicSlice: return is_in_parts(value.operand(0));
    default: return false;
  }
}

class ComplexSplitter : public Rewriter {
  Value rewrite(const Node& node, Values operands) override {
    if (node.op == Op::Real || node.op == Op::Imag) return part(node.op, operands[0]);
    if (node.op != Op::Select || !is_complex(node.type().dtype)) return Rewriter::rewrite(node, std::move(operands));
    const auto chosen = [&](Op which) {
      return builder_.emit(Op::Select, {operands[0], part(which, operands[1]), part(which, operands[2])});
    };
    return builder_.emit(Op::Complex, {chosen(Op::Real), chosen(Op::Imag)});
  }

  Value part(Op which, const Value& value) {
    if (!is_in_parts(value)) return builder_.emit(which, {value});
    if (value.op() == Op::Complex) return value.operand(which == Op::Imag);
    if (value.op() == Op::Constant) return builder_.constant(0, part_of(value.dtype()));
    Values operands = value.node->operands;
    operands[0] = part(which, operands[0]);
    return builder_.emit(value.op(), std::move(operands), value.node->attributes);
  }

  // A carry that is computed in parts stays in parts. The imaginary ones come after all other carries.
  Values rewrite_loop(const Node& node) override {
    const size_t count = node.arguments.size();
    std::vector<size_t> split;
    for (size_t k = 0; k < count; ++k) {
      const Value& next = node.regions[1].results[k];
      if (is_complex(next.dtype()) && is_in_parts(next)) split.push_back(k);
    }
    const auto apart = [&](Values values) {
      for (const size_t k : split) {
        values.push_back(part(Op::Imag, values[k]));
        values[k] = part(Op::Real, values[k]);
      }
      return values;
    };
    const auto joined = [&](Values values) {
      for (size_t n = 0; n < split.size(); ++n)
        values[split[n]] = builder_.emit(Op::Complex, {values[split[n]], values[count + n]});
      values.resize(count);
      return values;
    };
    const Values initial = apart(initial_carries(node)), arguments = arguments_like(initial);
    std::vector<Region> regions;
    for (const Region& region : node.regions) {
      builder_.open_region();
      bind_arguments(node, joined(arguments));
      rewrite_nodes(region);
      builder_.location = node.location;
      const Values results = replacements(region.results);
      regions.push_back(builder_.close_region(regions.empty() ? results : apart(results)));
    }
    return joined(results_of(builder_.loop(initial, arguments, std::move(regions[0]), std::move(regions[1]))));
  }
};

}  // namespace

Computation split_complex(const Computation& computation) { return ComplexSplitter().run(computation); }

}  // namespace tx
