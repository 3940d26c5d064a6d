#include "stablehlo/syntax.h"

#include <cmath>

#include "support/error.h"

namespace tx::stablehlo {
namespace {

constexpr const char* kElementTypes[kDTypeCount] = {
    "i1",   "ui8",  "i8",   "i16",  "i32",          "i64",          "f32",          "f64",      "f16",
    "bf16", "ui16", "ui32", "ui64", "complex<f16>", "complex<f32>", "complex<f64>", "f8E4M3FN", "f8E5M2",
};

std::string hexadecimal(uint64_t value, size_t digits) {
  std::string text(digits, '0');
  for (size_t k = digits; k-- > 0; value >>= 4) text[k] = "0123456789ABCDEF"[value & 15];
  return text;
}

}  // namespace

std::string tensor_type(const Type& type) {
  std::string text = "tensor<";
  for (const Size& extent : type.shape) text += (extent.is_symbolic() ? "?" : extent.text()) + "x";
  return text + kElementTypes[static_cast<int>(type.dtype)] + ">";
}

std::string tensor_types(const std::vector<Type>& types) { return "(" + join(types, tensor_type) + ")"; }

std::string number_literal(Bits bits, DType dtype) {
  if (is_float(dtype) && !std::isfinite(number_of(bits, dtype)))
    return "0x" + hexadecimal(stored_form(bits, dtype), 2 * size_of(dtype));
  // The shortest digits that give the same value, with the point that MLIR requires of a float.
  std::string text = scalar_text(bits, dtype);
  if (is_float(dtype) && text.find('.') == std::string::npos) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

std::string dense_literal(Bits bits, DType dtype) {
  if (!is_opaque(dtype)) return "dense<" + number_literal(bits, dtype) + ">";
  TX_ASSERT(bits == 0, "an opaque constant is not zero");
  return "dense<\"0x" + std::string(2 * size_of(dtype), '0') + "\">";
}

std::string bracketed(const Ints& values) { return "[" + join(values) + "]"; }

std::string int_array(const Ints& values) { return values.empty() ? "array<i64>" : "array<i64: " + join(values) + ">"; }

std::string string_literal(const std::string& text) {
  std::string literal = "\"";
  for (const unsigned char byte : text) {
    const bool is_plain = byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\';
    literal += is_plain ? std::string(1, static_cast<char>(byte)) : "\\" + hexadecimal(byte, 2);
  }
  return literal + "\"";
}

std::string location_suffix(const Location& location) {
  return location ? str(" loc(", string_literal(location->file), ":", location->line, ":0)") : "";
}

}  // namespace tx::stablehlo
