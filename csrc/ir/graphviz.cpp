#include "ir/graphviz.h"

#include "ir/printer.h"
#include "support/error.h"

namespace tx {
namespace {

std::string dot_string(const std::string& text) {
  std::string literal = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') literal += '\\';
    literal += letter == '\n'  ? "\\n"
               : letter == '&' ? "&amp;"
                               : std::string(1, static_cast<unsigned char>(letter) < ' ' ? ' ' : letter);
  }
  return literal + "\"";
}

class DotWriter {
 public:
  std::string run(const Computation& computation) {
    text_ = "digraph " + dot_string(computation.name) + " {\n  node [shape=box];\n";
    for (const Value& parameter : computation.parameters) add_node(*parameter.node);
    add_region(computation.body, "return");
    return text_ + edges_ + "}\n";
  }

 private:
  std::string add_box(const std::string& label, const Values& inputs) {
    const std::string name = str("n", next_name_++);
    text_ += str("  ", name, " [label=", dot_string(label), "];\n");
    for (const Value& input : inputs) edges_ += str("  ", names_.at(input.node.get()), " -> ", name, ";\n");
    return name;
  }

  void add_node(const Node& node) {
    const std::string types = join(node.types, [](const Type& type) { return type.text(); });
    const std::string name = add_box(str(name_of(node.op), " ", attribute_text(node), "\n", types), node.operands);
    names_[&node] = name;
    if (node.regions.empty()) return;
    const bool is_loop = node.op == Op::While;
    text_ += str("  subgraph cluster_", name, " {\n  label=", dot_string(std::string(name_of(node.op))), ";\n");
    for (const Value& argument : node.arguments) add_node(*argument.node);
    for (size_t side = 0; side < node.regions.size(); ++side) {
      const char* label = is_loop               ? (side ? "body" : "cond")
                          : node.op == Op::Cond ? (side ? "else" : "then")
                                                : (side ? "lowering" : "decomposition");
      text_ += str("  subgraph cluster_", name, "_", label, " {\n  label=", label, ";\n");
      const std::string end = add_region(node.regions[side], "yield");
      edges_ += str("  ", end, " -> ", name, " [style=dashed];\n");
      text_ += "  }\n";
    }
    text_ += "  }\n";
  }

  std::string add_region(const Region& region, const char* terminator) {
    for (const NodePtr& node : region.nodes) {
      if (node->op != Op::Parameter) add_node(*node);
    }
    return add_box(terminator, region.results);
  }

  std::string text_, edges_;
  std::unordered_map<const Node*, std::string> names_;
  int next_name_ = 0;
};

}  // namespace

std::string to_dot(const Computation& computation) { return DotWriter().run(computation); }

}  // namespace tx
