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
      if (&region != &node.regions[0]) text_ += str(indent, "} ", node.attributes.texts[kBackend], " lowering {\n");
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

}  // namespace

std::string attribute_text(const Node& node) {
  const Attributes& attributes = node.attributes;
  std::string text;
  const auto add = [&](const std::string& part) { text += text.empty() ? part : " " + part; };
  const auto add_list = [&](const char* name, const auto& values) {
    if (!values.empty()) add(str(name, "=[", join(values), "]"));
  };
  if (node.op == Op::Parameter) add(str(attributes.number));
  if (node.op == Op::Constant) add(scalar_text(attributes.number, attributes.dtype));
  if (!attributes.name.empty()) add(attributes.name);
  if (node.op == Op::Composite) {
    add(str("version=", attributes.number, " ", attributes.texts[kAttributes]));
    if (!attributes.texts[kSideEffect].empty()) add("side_effect=true");
  }
  if (node.op == Op::Shard || node.op == Op::Aten) add(join(attributes.texts));
  if (attributes.layout && !node.type().layout) add(attributes.layout->text());
  if (attributes.streaming) add(attributes.streaming->text());
  add_list("dims", attributes.dims);
  add_list("starts", attributes.starts);
  add_list("in_bounds", attributes.in_bounds);
  if (node.op == Op::Parameter) {
    add_list("strides", attributes.steps);
    if (attributes.shape.empty()) add("device_data=true");
  } else if (product(attributes.steps) != 1) {
    add_list("steps", attributes.steps);
  }
  if (attributes.combiner != Op::Copy) add(str("combiner=", name_of(attributes.combiner)));
  if (attributes.may_drop_nan) add("may_drop_nan=true");
  return text;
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
