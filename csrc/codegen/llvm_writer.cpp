#include "codegen/llvm_writer.h"

#include <cinttypes>
#include <cstdio>

#include "support/error.h"

namespace tx::codegen {

std::string Operand::type() const { return type_name(dtype, lanes); }

std::string vector_of(const std::string& element, int lanes) {
  return lanes == 1 ? element : "<" + std::to_string(lanes) + " x " + element + ">";
}

std::string type_name(DType dtype, int lanes) {
  if (is_float(dtype)) return vector_of(dtype == DType::Float32 ? "float" : "double", lanes);
  return vector_of(type_suffix(dtype, 1), lanes);
}

std::string type_suffix(DType dtype, int lanes) {
  const std::string element =
      (is_float(dtype) ? "f" : "i") + std::to_string(dtype == DType::Bool ? 1 : 8 * size_of(dtype));
  return lanes == 1 ? element : "v" + std::to_string(lanes) + element;
}

Operand constant(Bits bits, DType dtype, int lanes) {
  std::string scalar = scalar_text(dtype == DType::UInt8 ? static_cast<int8_t>(bits) : bits, dtype);
  if (is_float(dtype)) {
    // LLVM spells a float of either width as the bits of a double.
    char text[24];
    std::snprintf(text, sizeof text, "0x%016" PRIX64, static_cast<uint64_t>(bits));
    scalar = text;
  }
  return {lanes == 1 ? scalar : "splat (" + type_name(dtype) + " " + scalar + ")", dtype, lanes, scalar};
}

std::string shuffle_mask(const Ints& lanes) {
  return str("<", lanes.size(), " x i32> <", join(lanes, [](int64_t lane) { return "i32 " + std::to_string(lane); }),
             ">");
}

std::string opaque(const std::string& type, const std::string& value) {
  return str("call ", type, " asm \"\", \"=r,0\"(", type, " ", value, ") memory(none) nounwind willreturn");
}

std::string ModuleWriter::finish() const {
  std::string text = definitions_;
  for (const std::string& declaration : declarations_) text += declaration + "\n";
  // Without these, LLVM splits 512-bit vectors in two on some CPUs.
  text += str("attributes #0 = { nounwind \"min-legal-vector-width\"=\"", 8 * target.vector_bytes,
              "\" \"prefer-vector-width\"=\"", 8 * target.vector_bytes, "\" ", target.attributes, "}\n");
  return text + "!0 = !{!\"branch_weights\", i32 100000, i32 1}\n";
}

std::string FunctionWriter::assign(const std::string& instruction) {
  const std::string name = fresh();
  line(name + " = " + instruction);
  return name;
}

std::string FunctionWriter::allocate(const std::string& type, int alignment, std::string name) {
  if (name.empty()) name = fresh();
  entry_ += "  " + name + " = alloca " + type + ", align " + std::to_string(alignment) + "\n";
  return name;
}

void FunctionWriter::branch(const std::string& flag, const std::string& on_true, const std::string& on_false,
                            bool false_is_rare) {
  line("br i1 " + flag + ", label %" + on_true + ", label %" + on_false + (false_is_rare ? ", !prof !0" : ""));
}

std::string FunctionWriter::call(const std::string& result_type, const std::string& function,
                                 const Arguments& arguments) {
  const std::string callee = result_type + " @" + function + "(";
  module.declare("declare " + callee + join(arguments, [](const auto& argument) { return argument.first; }) + ")");
  const std::string instruction =
      "call " + callee + join(arguments, [](const auto& argument) { return argument.first + " " + argument.second; }) +
      ")";
  if (result_type != "void") return assign(instruction);
  line(instruction);
  return "";
}

void FunctionWriter::finish(const std::string& signature, const std::string& attributes, bool has_vectors) {
  module.define("define " + signature + " " + attributes + (has_vectors ? " #0" : " nounwind") + " {\nentry:\n" +
                entry_ + body_ + "}\n");
}

}  // namespace tx::codegen
