#include "stablehlo/export.h"

#include <algorithm>
#include <span>

#include "ir/resize.h"
#include "ir/rewriter.h"
#include "ir/verifier.h"
#include "stablehlo/cpu_faults.h"
#include "stablehlo/half_products.h"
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
  // Without `backend`, a call is an error.
  Exporter(ExportOptions options, const BackendOptions* backend) : options_(std::move(options)), backend_(backend) {
    precision_ = options_.precision;
  }

  BackendModule run(const Computation& original) {
    const Computation computation = legalise(original, options_.inline_composites);
    verify(computation);
    note_shardings(computation);
    text_ = "module @" + string_literal(computation.name) + " {\n";
    if (!module_.mesh.empty()) text_ += "  sdy.mesh @mesh = <" + module_.mesh + ">\n";
    if (backend_ && !module_.mesh.empty()) text_ += "  sdy.mesh @first = <[], device_ids=[0]>\n";
    write_function("public @main", computation.parameters, computation.body, nullptr, &computation);
    // Writing one decomposition may add others.
    for (size_t k = 0; k < decompositions_.size(); ++k) {
      const Node& node = *decompositions_[k];
      write_function("private @" + string_literal(node.as<attr::Composite>().symbol), node.arguments, node.regions[0],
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
      const std::string& mesh = node->as<attr::Shard>().mesh;
      if (!module_.mesh.empty() && module_.mesh != mesh)
        throw RuleError(str("it has two meshes, ", module_.mesh, " and ", mesh));
      module_.mesh = mesh;
      const Node& source = *node->operands[0].node;
      if (source.op == Op::Parameter)
        module_.parameter_shardings[source.as<attr::Parameter>().id] = node->as<attr::Shard>().dimensions;
    });
  }

  // An empty `dimensions` means that every device has all of it.
  std::string sharding_attribute(const Type& type, std::string dimensions) const {
    if (dimensions.empty()) dimensions = "[" + join(type.shape, [](const Size&) { return "{}"; }) + "]";
    return "sdy.sharding = #sdy.sharding<@mesh, " + dimensions + ">";
  }

  // All that follows the type of one of @main's parameters.
  std::string about_parameter(const Computation& main, int64_t k) const {
    std::vector<std::string> attributes;
    if (!module_.mesh.empty())
      attributes.push_back(sharding_attribute(main.parameters[k].type(), module_.parameter_shardings[k]));
    if (const auto written = std::ranges::find(main.written, k); !backend_ && written != main.written.end())
      attributes.push_back(
          str("tf.aliasing_output = ", main.output_count() + (written - main.written.begin()), " : i32"));
    const std::string name = k < std::ssize(options_.names) ? string_literal(options_.names[k]) : "";
    if (!name.empty()) attributes.push_back("torch_ext.name = " + name);
    const auto as_it_is = [](const std::string& text) { return text; };
    return (attributes.empty() ? "" : " {" + join(attributes, as_it_is) + "}") +
           (name.empty() ? "" : " loc(" + name + ")");
  }

  std::string about_result(const Value& result) const {
    const bool keeps = backend_ && backend_->keeps_shardings;
    if (module_.mesh.empty() || (keeps && result.op() != Op::Shard && !result.shape().empty())) return "";
    return " {" +
           sharding_attribute(result.type(),
                              keeps && result.op() == Op::Shard ? result.as<attr::Shard>().dimensions : "") +
           "}";
  }

  // It has either a `composite` or `main`.
  void write_function(const std::string& name, const Values& inputs, const Region& body, const Node* composite,
                      const Computation* main = nullptr) {
    const Names parameters = fresh(types_of(inputs));
    bind(inputs, parameters);
    const std::string takes = join(count_up(std::ssize(inputs)), [&](int64_t k) {
      return declared({parameters[k]}) + (main ? about_parameter(*main, k) : "");
    });
    const std::string gives = join(body.results, [&](const Value& result) {
      return tensor_type(result.type()) + (main ? about_result(result) : "");
    });
    text_ += str("  func.func ", name, "(", takes, ") -> (", gives, ") {\n");
    indent_ = "    ";
    bind_symbols(parameters, main ? symbol_count(*main) : 0);
    if (composite) write_side_effect(*composite, parameters);
    write_nodes(body);
    terminate("func.return", names(body.results));
    text_ += "  }\n";
  }

  // XLA drops a composite whose decomposition does nothing. It keeps this, and knows to do nothing for it.
  void write_side_effect(const Node& composite, const Names& operands) {
    if (!composite.as<attr::Composite>().has_side_effect) return;
    const Name marked = operands.empty() ? constant(0, DType::Int32) : operands[0];
    write_one("custom_call", {marked}, marked.type, "call_target_name = \"Sharding\", has_side_effect = true");
  }

  Names write_composite(const Node& node) {
    const auto& own = node.as<attr::Composite>();
    const Names operands = names(node.operands);
    if (options_.inline_composites) {
      write_side_effect(node, operands);
      bind(node.arguments, operands);
      write_nodes(node.regions[0]);
      return names(node.regions[0].results);
    }
    if (symbols_.insert(own.symbol).second) decompositions_.push_back(&node);
    // In the custom form, as consumers' documents show it.
    const Names made = fresh(node.types);
    text_ += str(indent_, made.empty() ? "" : texts(made) + " = ", "stablehlo.composite ", string_literal(own.name),
                 " ", texts(operands), " {composite_attributes = ", own.dictionary, ", decomposition = @",
                 string_literal(own.symbol), ", version = ", own.version, " : i32} : ", tensor_types(types(operands)),
                 " -> ", tensor_types(node.types), location_suffix(location_), "\n");
    return made;
  }

  Names write_call(const Node& node) {
    const bool is_sharded = !module_.mesh.empty();
    if (!backend_ || (is_sharded && node.as<attr::Effect>().handler != kPollHandler)) {
      throw RuleError(str(node.as<attr::Effect>().name, place_text(node.location), " runs on the host, and has no ",
                          is_sharded ? "sharded" : "StableHLO", " form"));
    }
    const auto row_major = [](const Type& type) {
      Ints order = count_up(type.rank());
      std::ranges::reverse(order);
      return str("dense<", order.empty() ? "" : bracketed(order), "> : tensor<", order.size(), "xindex>");
    };
    module_.call_handlers.push_back(node.as<attr::Effect>().handler);
    return write(
        "stablehlo.custom_call", names(node.operands), node.types,
        str("call_target_name = ", string_literal(backend_->callback_target),
            ", has_side_effect = true, api_version = 4 : i32, backend_config = {index = ",
            module_.call_handlers.size() - 1, " : ui64}, operand_layouts = [", join(types_of(node.operands), row_major),
            "], result_layouts = [", join(node.types, row_major), "]",
            // One device asks the host, and XLA tells the others.
            is_sharded ? ", sdy.sharding = #sdy.sharding_per_value<[<@first, []>]>" : ""));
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
    const HalfProducts halves(region);
    for (const NodePtr& node : region.nodes) {
      location_ = node->location;
      if (halves.is_unread(*node)) continue;
      if (node->op == Op::While) {
        bind(results_of(node), write_loop(*node));
      } else if (node->op == Op::Cond) {
        bind(results_of(node), write_cond(*node));
      } else if (node->op == Op::Composite) {
        bind(results_of(node), write_composite(*node));
      } else if (node->op == Op::Call) {
        bind(results_of(node), write_call(*node));
      } else if (node->op != Op::Parameter) {
        names_[{node}] = write_primitive(*this, *node, names(halves.operands_of(*node))).text;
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

  const ExportOptions options_;
  const BackendOptions* const backend_;
  BackendModule module_;
  std::vector<const Node*> decompositions_;
  std::unordered_set<std::string> symbols_;
  ValueMap<std::string> names_;
};

class ParameterMarker : public Rewriter {
 public:
  Computation mark(const Computation& computation, const BackendOptions& options) {
    bool can_keep = true;
    for_each_node(computation.body, [&](const NodePtr& node) {
      can_keep &= node->op != Op::Call && (node->op != Op::Shard || node->as<attr::Shard>().mesh == options.mesh);
    });
    if (!can_keep || options.parameter_shardings.empty()) return computation;
    for (const Value& parameter : computation.parameters) replacements_[parameter] = parameter;
    for (const auto& [id, dimensions] : options.parameter_shardings) {
      const Value& parameter = computation.parameters.at(id);
      replacements_[parameter] = builder_.emit<Op::Shard>({parameter}, {options.mesh, dimensions});
    }
    return {computation.name, computation.parameters, rewrite_body(computation.body), computation.written};
  }
};

}  // namespace

std::string export_text(const Computation& computation, const ExportOptions& options) {
  return Exporter(options, nullptr).run(computation).text;
}

BackendModules export_for_backend(const Computation& original, const BackendOptions& options) {
  const auto write = [&](const Computation& computation) {
    const bool has_status = computation.body.has_effects();
    BackendModule module = Exporter({true, options.precision}, &options)
                               .run(has_status ? simplify(thread_status(computation)) : computation);
    module.has_status = has_status;
    return module;
  };
  // Hoisting is left to XLA, which would store in full a broadcast that it finds outside the loop.
  Computation computation = simplify(ParameterMarker().mark(resolve_composites(original, "xla"), options));
  if (!options.is_for_cpu) return {write(computation)};
  computation = avoid_cpu_faults(computation, options.is_exact);

  BackendModules modules{write(make_loops_interruptible(computation, false)), {}, counted_work(computation)};
  if (!modules.counted.empty()) modules.for_long_runs = write(make_loops_interruptible(computation, true));
  return modules;
}

}  // namespace tx::stablehlo
