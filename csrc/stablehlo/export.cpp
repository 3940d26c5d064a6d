#include "stablehlo/export.h"

#include <algorithm>
#include <span>

#include "ir/resize.h"
#include "ir/verifier.h"
#include "stablehlo/cpu_faults.h"
#include "stablehlo/interruptible_loops.h"
#include "stablehlo/legalise.h"
#include "stablehlo/primitives.h"
#include "stablehlo/syntax.h"
#include "stablehlo/thread_status.h"
#include "support/error.h"
#include "transforms/passes.h"

namespace tx::stablehlo {
namespace {

class Exporter : private OpWriter {
 public:
  // Without a `callback_target`, a call is an error.
  Exporter(bool inline_composites, std::string callback_target)
      : inline_composites_(inline_composites), callback_target_(std::move(callback_target)) {}

  BackendModule run(const Computation& original) {
    const Computation computation = legalise(original, inline_composites_);
    verify(computation);
    note_shardings(computation);
    text_ = "module @" + string_literal(computation.name) + " {\n";
    if (!module_.mesh.empty()) text_ += "  sdy.mesh @mesh = <" + module_.mesh + ">\n";
    write_function("public @main", computation.parameters, computation.body, nullptr, symbol_count(computation));
    // Writing one decomposition may add others.
    for (size_t k = 0; k < decompositions_.size(); ++k) {
      const Node& node = *decompositions_[k];
      write_function("private @" + string_literal(node.attributes.texts[kSymbol]), node.arguments, node.regions[0],
                     &node);
    }
    module_.text = text_ + "}\n";
    return std::move(module_);
  }

 private:
  void note_shardings(const Computation& computation) {
    module_.parameter_shardings.resize(computation.parameters.size());
    for_each_node(computation.body, [&](const NodePtr& node) {
      if (node->op != Op::Shard) return;
      const std::string& mesh = node->attributes.texts[0];
      if (!module_.mesh.empty() && module_.mesh != mesh)
        throw RuleError(str("it has two meshes, ", module_.mesh, " and ", mesh));
      module_.mesh = mesh;
      const Node& source = *node->operands[0].node;
      if (source.op == Op::Parameter) module_.parameter_shardings[source.attributes.number] = node->attributes.texts[1];
    });
  }

  // An empty `dimensions` means that every device has all of it.
  std::string sharding_attribute(const Type& type, std::string dimensions) const {
    if (dimensions.empty()) dimensions = "[" + join(type.shape, [](const Size&) { return "{}"; }) + "]";
    return " {sdy.sharding = #sdy.sharding<@mesh, " + dimensions + ">}";
  }

  // `composite` is null for @main.
  void write_function(const std::string& name, const Values& inputs, const Region& body, const Node* composite,
                      int64_t symbols = 0) {
    const Names parameters = fresh(types_of(inputs));
    bind(inputs, parameters);
    const bool is_sharded = !composite && !module_.mesh.empty();
    const std::string takes = join(count_up(std::ssize(inputs)), [&](int64_t k) {
      return declared({parameters[k]}) +
             (is_sharded ? sharding_attribute(parameters[k].type, module_.parameter_shardings[k]) : "");
    });
    const std::string gives = join(types_of(body.results), [&](const Type& type) {
      return tensor_type(type) + (is_sharded ? sharding_attribute(type, "") : "");
    });
    text_ += str("  func.func ", name, "(", takes, ") -> (", gives, ") {\n");
    indent_ = "    ";
    bind_symbols(parameters, symbols);
    if (composite) write_side_effect(*composite, parameters);
    write_nodes(body);
    terminate("func.return", names(body.results));
    text_ += "  }\n";
  }

  // XLA drops a composite whose decomposition does nothing. It keeps this, and knows to do nothing for it.
  void write_side_effect(const Node& composite, const Names& operands) {
    if (composite.attributes.texts[kSideEffect].empty()) return;
    const Name marked = operands.empty() ? constant(0, DType::Int32) : operands[0];
    write_one("custom_call", {marked}, marked.type, "call_target_name = \"Sharding\", has_side_effect = true");
  }

  Names write_composite(const Node& node) {
    const Attributes& attributes = node.attributes;
    const Names operands = names(node.operands);
    if (inline_composites_) {
      write_side_effect(node, operands);
      bind(node.arguments, operands);
      write_nodes(node.regions[0]);
      return names(node.regions[0].results);
    }
    if (symbols_.insert(attributes.texts[kSymbol]).second) decompositions_.push_back(&node);
    // In the custom form, as consumers' documents show it.
    const Names made = fresh(node.types);
    text_ +=
        str(indent_, made.empty() ? "" : texts(made) + " = ", "stablehlo.composite ", string_literal(attributes.name),
            " ", texts(operands), " {composite_attributes = ", attributes.texts[kAttributes], ", decomposition = @",
            string_literal(attributes.texts[kSymbol]), ", version = ", attributes.number,
            " : i32} : ", tensor_types(types(operands)), " -> ", tensor_types(node.types), location_suffix(location_),
            "\n");
    return made;
  }

  Names write_call(const Node& node) {
    if (callback_target_.empty() || !module_.mesh.empty()) {
      const std::string where = node.location ? str(" at ", node.location->file, ":", node.location->line) : "";
      throw RuleError(str(node.attributes.name, where, " runs on the host, and has no ",
                          module_.mesh.empty() ? "StableHLO" : "sharded", " form"));
    }
    const auto row_major = [](const Type& type) {
      Ints order = count_up(type.rank());
      std::ranges::reverse(order);
      return str("dense<", order.empty() ? "" : bracketed(order), "> : tensor<", order.size(), "xindex>");
    };
    module_.call_handlers.push_back(node.attributes.number);
    return write(
        "stablehlo.custom_call", names(node.operands), node.types,
        str("call_target_name = ", string_literal(callback_target_),
            ", has_side_effect = true, api_version = 4 : i32, backend_config = {index = ",
            module_.call_handlers.size() - 1, " : ui64}, operand_layouts = [", join(types_of(node.operands), row_major),
            "], result_layouts = [", join(node.types, row_major), "]"));
  }

  void bind(std::span<const Value> values, const Names& made) {
    for (size_t k = 0; k < values.size(); ++k) names_[values[k]] = made[k].text;
  }

  Names names(std::span<const Value> values) const {
    Names known;
    for (const Value& value : values) known.push_back({names_.at(value), value.type()});
    return known;
  }

  void write_nodes(const Region& region) {
    for (const NodePtr& node : region.nodes) {
      location_ = node->location;
      if (node->op == Op::While) {
        bind(results_of(node), write_loop(*node));
      } else if (node->op == Op::Cond) {
        bind(results_of(node), write_cond(*node));
      } else if (node->op == Op::Composite) {
        bind(results_of(node), write_composite(*node));
      } else if (node->op == Op::Call) {
        bind(results_of(node), write_call(*node));
      } else if (node->op != Op::Parameter) {
        names_[{node}] = write_primitive(*this, *node, names(node->operands)).text;
      }
    }
  }

  // Captured values are carried through unchanged, so the text shows the whole signature.
  Names write_loop(const Node& node) {
    Values inputs, inside = node.arguments, handed_on;
    for (size_t k = 0; k < node.operands.size(); ++k) {
      const bool is_carry = k < node.arguments.size();
      if (!is_carry && node.operands[k].op() == Op::Constant) continue;
      inputs.push_back(node.operands[k]);
      if (!is_carry) handed_on.push_back(node.operands[k]);
    }
    inside.insert(inside.end(), handed_on.begin(), handed_on.end());
    const Names outside = names(handed_on);
    const auto region = [&](const Region& part, const Values& extra_results) {
      return [&] {
        bind(inside, start_block(types_of(inputs)));
        write_nodes(part);
        Values results = part.results;
        results.insert(results.end(), extra_results.begin(), extra_results.end());
        terminate("stablehlo.return", names(results));
      };
    };
    const Values none;
    const Names results = write("stablehlo.while", names(inputs), types_of(inputs), "",
                                {region(node.regions[0], none), region(node.regions[1], handed_on)});
    bind(handed_on, outside);
    return results;
  }

  Names write_cond(const Node& node) {
    std::vector<RegionWriter> branches;
    for (const Region& branch : node.regions) {
      branches.push_back([&] {
        write_nodes(branch);
        terminate("stablehlo.return", names(branch.results));
      });
    }
    return write("stablehlo.if", names(std::span(node.operands).first(1)), node.types, "", branches);
  }

  const bool inline_composites_;
  const std::string callback_target_;
  BackendModule module_;
  std::vector<const Node*> decompositions_;
  std::unordered_set<std::string> symbols_;
  ValueMap<std::string> names_;
};

}  // namespace

std::string export_text(const Computation& computation, bool inline_composites) {
  return Exporter(inline_composites, "").run(computation).text;
}

BackendModules export_for_backend(const Computation& original, const std::string& callback_target, bool is_for_cpu,
                                  bool is_exact) {
  const auto write = [&](const Computation& computation) {
    const bool has_status = computation.body.has_effects();
    BackendModule module =
        Exporter(true, callback_target).run(has_status ? simplify(thread_status(computation)) : computation);
    module.has_status = has_status;
    return module;
  };
  // Hoisting is left to XLA, which would store in full a broadcast that it finds outside the loop.
  Computation computation = simplify(resolve_composites(original, "xla"));
  if (is_for_cpu) computation = avoid_cpu_faults(computation, is_exact);
  bool is_sharded = false;
  for_each_node(computation.body, [&](const NodePtr& node) { is_sharded |= node->op == Op::Shard; });
  if (!is_for_cpu || is_sharded) return {write(computation)};

  BackendModules modules{write(make_loops_interruptible(computation, false)), {}, counted_work(computation)};
  if (!modules.counted.empty()) modules.for_long_runs = write(make_loops_interruptible(computation, true));
  return modules;
}

}  // namespace tx::stablehlo
