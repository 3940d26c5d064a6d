#include "stablehlo/op_writer.h"

#include "ir/size_arithmetic.h"
#include "ir/size_guards.h"
#include "stablehlo/syntax.h"
#include "support/error.h"

namespace tx::stablehlo {
namespace {

struct SizeWriter {
  OpWriter& out;
  const Names& symbols;

  Name constant(int64_t number) const { return out.constant(number, DType::Int64); }
  Name symbol(int64_t number) const { return symbols.at(number); }
  Name apply(Op op, const Name& left, const Name& right) const {
    const char* name = op == Op::Add   ? "add"
                       : op == Op::Mul ? "multiply"
                       : op == Op::Div ? "divide"
                       : op == Op::Max ? "maximum"
                                       : "minimum";
    return out.write_one(name, {left, right}, kWord);
  }
};

}  // namespace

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

Names OpWriter::fresh(const std::vector<Type>& types) {
  Names made;
  for (const Type& type : types) made.push_back({"%" + std::to_string(next_name_++), type});
  return made;
}

Names OpWriter::write(const std::string& op, const Names& operands, const std::vector<Type>& results,
                      const std::string& attributes, const std::vector<RegionWriter>& regions) {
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

Name OpWriter::write_one(const std::string& op, const Names& operands, const Type& result,
                         const std::string& attributes, const std::vector<RegionWriter>& regions) {
  return write("stablehlo." + op, operands, {result}, attributes, regions)[0];
}

Names OpWriter::start_block(const std::vector<Type>& types) {
  const Names arguments = fresh(types);
  text_ += indent_.substr(2) + "^entry(" + declared(arguments) + "):\n";
  return arguments;
}

Name OpWriter::constant(Bits bits, DType dtype) {
  const Type type{dtype, {}};
  return write_one("constant", {}, type, "value = " + dense_literal(bits, dtype) + " : " + tensor_type(type));
}

Name OpWriter::compare(const char* direction, const Names& operands) {
  return write_one("compare", operands, {DType::Bool, operands[0].type.shape},
                   str("comparison_direction = #stablehlo<comparison_direction ", direction, ">"));
}

void OpWriter::bind_symbols(const Names& parameters, int64_t count) {
  Sizes sizes;
  std::vector<std::pair<Name, int64_t>> places;
  for (const Name& parameter : parameters) {
    for (int64_t dim = 0; dim < parameter.type.rank(); ++dim)
      sizes.push_back(parameter.type.shape[dim]), places.emplace_back(parameter, dim);
  }
  const auto bindings = SizeGuards::bindings_in(sizes, count);
  if (!bindings) throw RuleError("it has a size that is no dimension of a parameter");
  const SizeWriter arithmetic{*this, symbols_};
  for (const auto& [position, factor, offset] : *bindings) {
    const auto& [parameter, dim] = places[position];
    const Name extent =
        write_one("get_dimension_size", {parameter}, {DType::Int32, {}}, str("dimension = ", dim, " : i64"));
    Name value = write_one("convert", {extent}, kWord);
    if (offset != 0) value = arithmetic.apply(Op::Add, value, arithmetic.constant(-offset));
    symbols_.push_back(factor == 1 ? value : arithmetic.apply(Op::Div, value, arithmetic.constant(factor)));
  }
}

Name OpWriter::size(const Size& size) {
  SizeWriter arithmetic{*this, symbols_};
  return write_formula(size.expr(), arithmetic);
}

Name OpWriter::vector_of(const Names& scalars) {
  Names parts;
  for (const Name& scalar : scalars) parts.push_back(write_one("reshape", {scalar}, {DType::Int64, {1}}));
  return write_one("concatenate", parts, {DType::Int64, {parts.size()}}, "dimension = 0 : i64");
}

Name OpWriter::vector_of(const Sizes& sizes) {
  Names scalars;
  for (const Size& one : sizes) scalars.push_back(size(one));
  return vector_of(scalars);
}

// Without HIGHEST, GPUs and TPUs multiply float32 at a lower precision.
std::string OpWriter::precision_config(DType dtype) const {
  const bool is_half = dtype == DType::Float16 || dtype == DType::BFloat16;
  const std::string level = is_half ? "DEFAULT" : dtype == DType::Float32 ? precision_ : "HIGHEST";
  return str("precision_config = [#stablehlo<precision ", level, ">, #stablehlo<precision ", level, ">]");
}

Name OpWriter::iota(const Type& type, int64_t dim) {
  const std::string attribute = str("iota_dimension = ", dim, " : i64");
  return type.shape.is_symbolic() ? write_one("dynamic_iota", {vector_of(type.shape)}, type, attribute)
                                  : write_one("iota", {}, type, attribute);
}

Name OpWriter::reshape(const Name& operand, const Type& type) {
  return type.shape.is_symbolic() ? write_one("dynamic_reshape", {operand, vector_of(type.shape)}, type)
                                  : write_one("reshape", {operand}, type);
}

Name OpWriter::broadcast(const Name& operand, const Type& type, const Ints& dims) {
  const std::string attribute = "broadcast_dimensions = " + int_array(dims);
  return type.shape.is_symbolic()
             ? write_one("dynamic_broadcast_in_dim", {operand, vector_of(type.shape)}, type, attribute)
             : write_one("broadcast_in_dim", {operand}, type, attribute);
}

}  // namespace tx::stablehlo
