#include "stablehlo/export.h"

#include <algorithm>
#include <functional>
#include <map>
#include <span>

#include "ir/error.h"
#include "ir/type_rules.h"
#include "ir/verifier.h"
#include "passes/passes.h"
#include "stablehlo/legalise.h"
#include "stablehlo/syntax.h"
#include "stablehlo/thread_status.h"

namespace tx::stablehlo {
namespace {

// Where StableHLO's name is not ours.
std::string spelling_of(Op op, DType dtype) {
  static const std::map<Op, const char*> kNames = {
      {Op::Neg, "negate"},         {Op::Round, "round_nearest_even"},
      {Op::Exp, "exponential"},    {Op::Expm1, "exponential_minus_one"},
      {Op::Log1p, "log_plus_one"}, {Op::Sin, "sine"},
      {Op::Cos, "cosine"},         {Op::Bitcast, "bitcast_convert"},
      {Op::Sub, "subtract"},       {Op::Mul, "multiply"},
      {Op::Div, "divide"},         {Op::Rem, "remainder"},
      {Op::Pow, "power"},          {Op::Max, "maximum"},
      {Op::Min, "minimum"},        {Op::UpdateSlice, "dynamic_update_slice"},
  };
  if (op == Op::ShiftRight) return is_signed(dtype) ? "shift_right_arithmetic" : "shift_right_logical";
  return kNames.contains(op) ? kNames.at(op) : std::string(name_of(op));
}

std::string bracketed(const Ints& values) { return "[" + join(values) + "]"; }

struct Name {
  std::string text;
  Type type;
};
using Names = std::vector<Name>;

std::string texts(const Names& names) {
  return join(names, [](const Name& name) { return name.text; });
}

std::vector<Type> types(const Names& names) {
  std::vector<Type> all;
  for (const Name& name : names) all.push_back(name.type);
  return all;
}

std::string declared(const Names& names) {
  return join(names, [](const Name& name) { return name.text + ": " + tensor_type(name.type); });
}

// Ops are written in MLIR's generic form, which is the same for all and does not change between versions.
class Exporter {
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
    write_function("public @main", computation.parameters, computation.body, nullptr);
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
  using RegionWriter = std::function<void()>;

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
    if (dimensions.empty()) dimensions = "[" + join(type.shape, [](int64_t) { return "{}"; }) + "]";
    return " {sdy.sharding = #sdy.sharding<@mesh, " + dimensions + ">}";
  }

  // `composite` is null for @main.
  void write_function(const std::string& name, const Values& inputs, const Region& body, const Node* composite) {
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

  Name write_order(const Node& node, const Name& keys) {
    const Type all{DType::Int64, keys.type.shape}, key{keys.type.dtype, {}}, position{DType::Int64, {}},
        flag{DType::Bool, {}};
    const std::string last = str(all.rank() - 1, " : i64");
    const RegionWriter precedes = [&] {
      Names pair = start_block({key, key, position, position});
      if (!node.attributes.dims.empty()) std::swap(pair[0], pair[1]);
      Name less = compare("LT", {pair[0], pair[1]});
      if (is_float(key.dtype)) {
        const Names nan_is_second = {compare("EQ", {pair[0], pair[0]}), compare("NE", {pair[1], pair[1]})};
        less = write_one("or", {less, write_one("and", nan_is_second, flag)}, flag);
      }
      terminate("stablehlo.return", {less});
    };
    const Name positions = write_one("iota", {}, all, "iota_dimension = " + last);
    const Name sorted = write("stablehlo.sort", {keys, positions}, {keys.type, all},
                              "is_stable = true, dimension = " + last, {precedes})[1];
    if (all == node.type()) return sorted;
    const Attributes first{.shape = node.type().shape, .starts = Ints(all.rank(), 0), .steps = Ints(all.rank(), 1)};
    return write_one("slice", {sorted}, node.type(), slice_attributes(first, all.shape));
  }

  Name compare(const char* direction, const Names& operands) {
    return write_one("compare", operands, {DType::Bool, operands[0].type.shape},
                     str("comparison_direction = #stablehlo<comparison_direction ", direction, ">"));
  }

  Names fresh(const std::vector<Type>& types) {
    Names made;
    for (const Type& type : types) made.push_back({"%" + std::to_string(next_name_++), type});
    return made;
  }

  void bind(std::span<const Value> values, const Names& made) {
    for (size_t k = 0; k < values.size(); ++k) names_[values[k]] = made[k].text;
  }

  Names names(std::span<const Value> values) const {
    Names known;
    for (const Value& value : values) known.push_back({names_.at(value), value.type()});
    return known;
  }

  Names write(const std::string& op, const Names& operands, const std::vector<Type>& results,
              const std::string& attributes = "", const std::vector<RegionWriter>& regions = {}) {
    const Names made = fresh(results);
    const Location location = location_;
    text_ += indent_ + (made.empty() ? "" : texts(made) + " = ") + "\"" + op + "\"(" + texts(operands) + ")";
    for (size_t k = 0; k < regions.size(); ++k) {
      text_ += k == 0 ? " ({\n" : ", {\n";
      indent_ += "  ";
      regions[k]();
      indent_.resize(indent_.size() - 2);
      text_ += indent_ + (k + 1 == regions.size() ? "})" : "}");
    }
    if (!attributes.empty()) text_ += " {" + attributes + "}";
    text_ += " : " + tensor_types(types(operands)) + " -> " + tensor_types(results) + location_suffix(location) + "\n";
    location_ = location;
    return made;
  }

  Name write_one(const std::string& op, const Names& operands, const Type& result, const std::string& attributes = "",
                 const std::vector<RegionWriter>& regions = {}) {
    return write("stablehlo." + op, operands, {result}, attributes, regions)[0];
  }

  void terminate(const char* op, const Names& results) { write(op, results, {}); }

  Names start_block(const std::vector<Type>& types) {
    const Names arguments = fresh(types);
    text_ += indent_.substr(2) + "^entry(" + declared(arguments) + "):\n";
    return arguments;
  }

  Name constant(Bits bits, DType dtype) {
    const Type type{dtype, {}};
    return write_one("constant", {}, type, "value = " + dense_literal(bits, dtype) + " : " + tensor_type(type));
  }

  RegionWriter combining(Op combiner, DType dtype) {
    return [=, this] {
      const Type scalar{dtype, {}};
      const Names pair = start_block({scalar, scalar});
      terminate("stablehlo.return",
                {combiner == Op::Copy ? pair[1] : write_one(spelling_of(combiner, dtype), pair, scalar)});
    };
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
        names_[{node}] = write_node(*node).text;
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

  Name write_node(const Node& node) {
    const Attributes& attributes = node.attributes;
    const Type& type = node.type();
    Names operands = names(node.operands);
    const Shape source = operands.empty() ? Shape() : operands[0].type.shape;
    const auto plain = [&](const std::string& op, const std::string& text) {
      return write_one(op, operands, type, text);
    };
    switch (node.op) {
      case Op::Constant: return constant(attributes.number, type.dtype);
      case Op::Iota: return plain("iota", str("iota_dimension = ", attributes.dims[0], " : i64"));
      case Op::Eq: return compare("EQ", operands);
      case Op::Ne: return compare("NE", operands);
      case Op::Lt: return compare("LT", operands);
      case Op::Le: return compare("LE", operands);
      case Op::Broadcast: return plain("broadcast_in_dim", "broadcast_dimensions = " + int_array(attributes.dims));
      case Op::Transpose: return plain("transpose", "permutation = " + int_array(attributes.dims));
      case Op::Reverse: return plain("reverse", "dimensions = " + int_array(attributes.dims));
      case Op::DynamicSlice: return plain("dynamic_slice", "slice_sizes = " + int_array(type.shape));
      case Op::Concat: return plain("concatenate", str("dimension = ", attributes.dims[0], " : i64"));
      case Op::Slice: return plain("slice", slice_attributes(attributes, source));
      case Op::Pad: return plain("pad", pad_attributes(attributes, source));
      case Op::Dot: return plain("dot_general", dot_attributes(type.rank()));
      case Op::Order: return write_order(node, operands[0]);
      case Op::Shard:
        return write("sdy.sharding_constraint", operands, {type},
                     "sharding = #sdy.sharding<@mesh, " + attributes.texts[1] + ">")[0];
      case Op::Gather: return write_gather(node, operands);
      case Op::Scatter: return write_scatter(node, operands);
      case Op::Reduce:
      case Op::Cumulative:
        operands.push_back(constant(identity_of(attributes.combiner, type.dtype), type.dtype));
        return write_one(node.op == Op::Reduce ? "reduce" : "reduce_window", operands, type,
                         node.op == Op::Reduce ? "dimensions = " + int_array(attributes.dims)
                                               : window_attributes(source, attributes.dims[0]),
                         {combining(attributes.combiner, type.dtype)});
      default: return plain(spelling_of(node.op, type.dtype), "");
    }
  }

  static std::string slice_attributes(const Attributes& attributes, const Shape& source) {
    Ints starts, limits;
    for (size_t dim = 0; dim < source.size(); ++dim) {
      const int64_t count = attributes.shape[dim];
      starts.push_back(count ? attributes.starts[dim] : 0);
      limits.push_back(count ? starts[dim] + (count - 1) * attributes.steps[dim] + 1 : 0);
    }
    return str("start_indices = ", int_array(starts), ", limit_indices = ", int_array(limits),
               ", strides = ", int_array(attributes.steps));
  }

  static std::string pad_attributes(const Attributes& attributes, const Shape& source) {
    Ints after;
    for (size_t dim = 0; dim < source.size(); ++dim)
      after.push_back(attributes.shape[dim] - attributes.starts[dim] - source[dim]);
    return str("edge_padding_low = ", int_array(attributes.starts), ", edge_padding_high = ", int_array(after),
               ", interior_padding = ", int_array(Ints(source.size(), 0)));
  }

  // Without HIGHEST, GPUs and TPUs multiply float32 at a lower precision.
  static std::string dot_attributes(int64_t rank) {
    const std::string batch = bracketed(count_up(rank - 2));
    return str("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = ", batch,
               ", rhs_batching_dimensions = ", batch, ", lhs_contracting_dimensions = [", rank - 1,
               "], rhs_contracting_dimensions = [", rank - 2,
               "]>, precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]");
  }

  // Each window reaches back to the start of its row.
  static std::string window_attributes(const Shape& shape, int64_t along) {
    Ints window(shape.size(), 1);
    window[along] = shape[along];
    const std::string padding = join(window, [](int64_t extent) { return bracketed({extent - 1, 0}); });
    return str("window_dimensions = ", int_array(window), ", padding = dense<[", padding, "]> : tensor<", shape.size(),
               "x2xi64>");
  }

  // The index tensors, joined along a new last dimension.
  Name index_vectors(std::span<const Name> indices) {
    Type type = indices[0].type;
    type.shape.push_back(1);
    Names columns;
    for (const Name& index : indices) columns.push_back(write_one("reshape", {index}, type));
    if (columns.size() == 1) return columns[0];
    type.shape.back() = std::ssize(columns);
    return write_one("concatenate", columns, type, str("dimension = ", type.rank() - 1, " : i64"));
  }

  static Ints window_dims(int64_t index_rank, int64_t part_rank) {
    Ints dims = count_up(part_rank);
    dims.erase(dims.begin(), dims.begin() + index_rank);
    return dims;
  }

  Name write_gather(const Node& node, const Names& operands) {
    const Ints& dims = node.attributes.dims;
    const int64_t index_rank = operands[1].type.rank();
    Shape sizes = operands[0].type.shape;
    for (const int64_t dim : dims) sizes[dim] = 1;
    return write_one("gather", {operands[0], index_vectors(std::span(operands).subspan(1))}, node.type(),
                     str("dimension_numbers = #stablehlo.gather<offset_dims = ",
                         bracketed(window_dims(index_rank, node.type().rank())),
                         ", collapsed_slice_dims = ", bracketed(dims), ", start_index_map = ", bracketed(dims),
                         ", index_vector_dim = ", index_rank, ">, slice_sizes = ", int_array(sizes)));
  }

  Name write_scatter(const Node& node, const Names& operands) {
    const std::string dims = bracketed(node.attributes.dims);
    const int64_t index_rank = operands[2].type.rank();
    return write_one("scatter", {operands[0], index_vectors(std::span(operands).subspan(2)), operands[1]}, node.type(),
                     str("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = ",
                         bracketed(window_dims(index_rank, operands[1].type.rank())), ", inserted_window_dims = ", dims,
                         ", scatter_dims_to_operand_dims = ", dims, ", index_vector_dim = ", index_rank, ">"),
                     {combining(node.attributes.combiner, node.type().dtype)});
  }

  const bool inline_composites_;
  const std::string callback_target_;
  BackendModule module_;
  std::vector<const Node*> decompositions_;
  std::unordered_set<std::string> symbols_;
  std::string text_, indent_;
  ValueMap<std::string> names_;
  int next_name_ = 0;
  Location location_;
};

}  // namespace

std::string export_text(const Computation& computation, bool inline_composites) {
  return Exporter(inline_composites, "").run(computation).text;
}

BackendModule export_for_backend(const Computation& original, const std::string& callback_target) {
  // Hoisting is left to XLA, which would store in full a broadcast that it finds outside the loop.
  Computation computation = simplify(resolve_composites(original, "xla"));
  const bool has_status = computation.body.has_effects();
  if (has_status) computation = simplify(thread_status(computation));
  BackendModule module = Exporter(true, callback_target).run(computation);
  module.has_status = has_status;
  return module;
}

}  // namespace tx::stablehlo
