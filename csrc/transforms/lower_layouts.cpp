#include "ir/rewriter.h"
#include "layout/ops.h"
#include "transforms/passes.h"

namespace tx {
namespace {

// The layout in which a lowered value is stored, or null.
LayoutPtr stored_layout(const Value& value) {
  return value.op() == Op::FromRaw ? value.as<attr::Relayout>().type.layout : nullptr;
}

bool is_stored_as(const Value& value, const Layout& layout) {
  return stored_layout(value) && *stored_layout(value) == layout;
}

Value without_pull(const Value& value) { return value.op() == Op::Pull ? value.operand(0) : value; }

class LayoutLowering : public Rewriter {
 public:
  Computation lower(const Computation& computation) {
    for (const Value& parameter : computation.parameters) {
      builder_.location = parameter.node->location;
      // The `raw` of a parameter in its own layout is the memory that the caller passes.
      replacements_[parameter] = parameter.type().layout ? stored(parameter, parameter.type()) : parameter;
    }
    return {computation.name, computation.parameters, rewrite_body(computation.body), computation.written};
  }

 private:
  Value raw(const Value& value, const Layout& layout) {
    return is_stored_as(value, layout) ? value.operand(0) : layout::emit_raw(builder_, value, layout);
  }

  Value stored(const Value& value, const Type& type) {
    return layout::emit_from_raw(builder_, raw(value, *type.layout), type);
  }

  Value rewrite(const Node& node, Values operands) override {
    switch (node.op) {
      case Op::ToLayout:
        if (operands[0].dtype() != node.type().dtype) {
          operands[0] = builder_.emit<Op::Convert>(operands, {.dtype = node.type().dtype});
        }
        return stored(operands[0], node.type());
      case Op::Raw: return raw(operands[0], *node.as<attr::Relayout>().type.layout);
      // A view's map and its inverse, which its readers apply, compose to nothing. The base's map is what remains.
      case Op::ViewLayout: return operands[0];
      case Op::StreamLayout: {
        attr::Stream attributes = node.as<attr::Stream>();
        attributes.type.layout = nullptr;
        return builder_.emit(attributes.combiner == Op::Copy ? Op::Pull : node.op, {without_pull(operands[0])},
                             attributes);
      }
      case Op::Reshape:
        if (node.type().bytes() > layout::kMaxAssembledBytes && !only_splits(operands[0].shape(), node.type().shape)) {
          operands[0] = without_pull(operands[0]);
        }
        break;
      default:
        // A write through a stream goes to its source.
        if (kind_of(node.op) == OpKind::Update) operands[0] = without_pull(operands[0]);
    }
    return Rewriter::rewrite(node, std::move(operands));
  }

  // A carry that starts and ends each step in one layout is carried as its stored elements.
  Values rewrite_loop(const Node& node) override {
    const Region& body = node.regions[1];
    Values initial, arguments;
    std::vector<LayoutPtr> layouts;
    for (size_t k = 0; k < node.arguments.size(); ++k) {
      const Value first = replacement(node.operands[k]);
      const Value& next = body.results[k];
      const bool is_kept = next.op() == Op::ToLayout && is_stored_as(first, *next.type().layout);
      layouts.push_back(is_kept ? next.type().layout : nullptr);
      initial.push_back(is_kept ? first.operand(0) : first);
      arguments.push_back(builder_.argument(initial.back().type(), builder_.depth()));
    }
    const auto as_tensors = [&](Values carries) {
      for (size_t k = 0; k < carries.size(); ++k) {
        const Type type{node.types[k].dtype, node.types[k].shape, layouts[k]};
        if (layouts[k]) carries[k] = layout::emit_from_raw(builder_, carries[k], type);
      }
      return carries;
    };
    std::vector<Region> regions;
    for (const Region& region : node.regions) {
      builder_.open_region();
      const Values carries = as_tensors(arguments);
      bind_arguments(node, carries);
      rewrite_nodes(region);
      Values results = replacements(region.results);
      for (size_t k = 0; &region == &body && k < results.size(); ++k) {
        if (layouts[k]) results[k] = raw(results[k], *layouts[k]);
      }
      builder_.location = node.location;
      regions.push_back(builder_.close_region(std::move(results)));
    }
    return as_tensors(results_of(builder_.loop(initial, arguments, std::move(regions[0]), std::move(regions[1]))));
  }
};

}  // namespace

Computation lower_layouts(const Computation& computation) { return LayoutLowering().lower(computation); }

}  // namespace tx
