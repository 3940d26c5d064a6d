#include "ir/printer.h"

#include <iomanip>
#include <span>

#include "ir/layout.h"
#include "support/error.h"

namespace tx {
namespace {

class Printer {
 public:
  std::string print(const Computation& computation) {
    text_ = str("computation ", std::quoted(computation.name), " {\n");
    for (const Value& parameter : computation.parameters) print_node(parameter.node, "  ");
    print_region(computation.body, "  ", "return");
    for (size_t k = 0; k < computation.written.size(); ++k) {
      text_ += str("  result ", computation.output_count() + k, " overwrites ",
                   names_.at(computation.parameters[computation.written[k]]), "\n");
    }
    return text_ + "}\n";
  }

 private:
  std::string define(const Values& values) {
    return join(values, [&](const Value& value) {
      const std::string& name = names_[value] = str("%", next_name_++);
      return str(name, ": ", value.type().text());
    });
  }

  std::string use(std::span<const Value> values) const {
    return join(values, [&](const Value& value) { return names_.at(value); });
  }

  void print_region(const Region& region, const std::string& indent, const char* terminator) {
    for (const NodePtr& node : region.nodes) {
      if (node->op != Op::Parameter) print_node(node, indent);
    }
    text_ += str(indent, terminator, region.results.empty() ? "" : " ", use(region.results), "\n");
  }

  void print_node(const NodePtr& node, const std::string& indent) {
    text_ += indent;
    if (!node->types.empty()) text_ += define(results_of(node)) + " = ";
    text_ += name_of(node->op);
    if (node->op == Op::Composite) return print_composite(*node, indent);
    if (kind_of(node->op) == OpKind::Control) return print_control(*node, indent);
    if (!node->operands.empty()) text_ += str("(", use(node->operands), ")");
    const std::string attributes = attribute_text(*node);
    text_ += str(attributes.empty() ? "" : " ", attributes, "\n");
  }

  void print_composite(const Node& node, const std::string& indent) {
    text_ += str("(", use(node.operands), ") ", attribute_text(node), "\n");
    text_ += str(indent, "    of(", define(node.arguments), ") decomposition {\n");
    for (const Region& region : node.regions) {
      if (&region != &node.regions[0]) text_ += str(indent, "} ", node.as<attr::Composite>().backend, " lowering {\n");
      print_region(region, indent + "  ", "yield");
    }
    text_ += indent + "}\n";
  }

  void print_control(const Node& node, const std::string& indent) {
    const bool is_loop = node.op == Op::While;
    const std::span operands(node.operands);
    const size_t explicit_count = is_loop ? node.arguments.size() : 1;
    text_ += str("(", use(operands.first(explicit_count)), ") captures(", use(operands.subspan(explicit_count)), ")");
    if (is_loop) text_ += str("\n", indent, "    carries(", define(node.arguments), ")");
    text_ += is_loop ? " cond {\n" : " then {\n";
    print_region(node.regions[0], indent + "  ", "yield");
    text_ += indent + (is_loop ? "} body {\n" : "} else {\n");
    print_region(node.regions[1], indent + "  ", "yield");
    text_ += indent + "}\n";
  }

  std::string text_;
  ValueMap<std::string> names_;
  int next_name_ = 0;
};

// The attributes that a node's type does not show, as words.
class AttributePrinter {
 public:
  explicit AttributePrinter(const Node& node) : node_(node) {}
  std::string text;

  void operator()(const attr::Data& own) {
    if (own.size) add(own.size->text());
    add_list("strides", own.strides);
  }
  void operator()(const attr::Parameter& own) {
    add(str(own.id)), add_list("strides", own.strides), add_flag("device_data=true", own.type.shape.empty());
  }
  void operator()(const attr::Constant& own) {
    add(scalar_text(own.bits, own.dtype)), add_flag("device_data=false", own.was_leaf);
  }
  void operator()(const attr::Formula& own) { add(own.size.text()); }
  void operator()(const attr::Order& own) { add_flag("descending=true", own.is_descending); }
  void operator()(const attr::Shard& own) { add(own.mesh + ", " + own.dimensions); }
  void operator()(const attr::Relayout& own) {
    if (own.type.layout && !node_.type().layout) add(own.type.layout->text());
  }
  void operator()(const attr::Stream& own) { add(own.streaming->text()), add_combiner(own.combiner); }
  void operator()(const attr::Aten& own) { add(own.name), add(join(own.arguments)), add_list("kept", own.kept); }
  void operator()(const attr::Loop& own) { add_flag("masked", own.is_masked); }
  void operator()(const attr::Composite& own) {
    add(str(own.name, " version=", own.version, " ", own.dictionary));
    add_flag("side_effect=true", own.has_side_effect);
  }
  void operator()(const attr::Effect& own) { add(own.name); }

  // The ops that move or combine elements.
  void operator()(const auto& own) {
    if constexpr (requires { own.dim; }) add_list("dims", Ints{own.dim});
    if constexpr (requires { own.dims; }) add_list("dims", own.dims);
    if constexpr (requires { own.starts; }) add_list("starts", own.starts);
    if constexpr (requires { own.in_bounds; }) add_list("in_bounds", own.in_bounds);
    if constexpr (requires { own.steps; }) add_list("steps", product(own.steps) == 1 ? Sizes() : own.steps);
    if constexpr (requires { own.combiner; }) add_combiner(own.combiner);
    if constexpr (requires { own.may_drop_nan; }) add_flag("may_drop_nan=true", own.may_drop_nan);
  }

 private:
  void add(const std::string& word) { text += text.empty() || word.empty() ? word : " " + word; }
  void add_flag(const char* word, bool is_set) { add(is_set ? word : ""); }
  void add_list(const char* name, const auto& items) { add(items.empty() ? "" : str(name, "=[", join(items), "]")); }
  void add_combiner(Op combiner) { add(combiner == Op::Copy ? "" : str("combiner=", name_of(combiner))); }

  const Node& node_;
};

}  // namespace

std::string attribute_text(const Node& node) {
  AttributePrinter printer(node);
  std::visit(printer, node.attributes);
  return printer.text;
}

std::vector<std::pair<std::string, std::string>> outline(const Computation& computation) {
  std::vector<std::pair<std::string, std::string>> lines;
  const auto add = [&](const NodePtr& node) {
    std::string text = str(name_of(node->op), " ", join(node->types, [](const Type& type) { return type.text(); }));
    if (const std::string attributes = attribute_text(*node); !attributes.empty()) text += " " + attributes;
    lines.emplace_back(text, node->location ? str(node->location->file, ":", node->location->line) : "");
  };
  for_each_node(computation.body, add);
  return lines;
}

std::string print(const Computation& computation) { return Printer().print(computation); }

}  // namespace tx
