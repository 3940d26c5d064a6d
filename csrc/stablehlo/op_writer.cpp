#include "stablehlo/op_writer.h"

#include "stablehlo/syntax.h"
#include "support/error.h"

namespace tx::stablehlo {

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

}  // namespace tx::stablehlo
