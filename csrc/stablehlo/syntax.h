// How MLIR spells types, numbers and strings.
#pragma once

#include <string>

#include "ir/graph.h"

namespace tx::stablehlo {

std::string tensor_type(const Type& type);
std::string tensor_types(const std::vector<Type>& types);
std::string number_literal(Bits bits, DType dtype);
std::string dense_literal(Bits bits, DType dtype);
std::string bracketed(const Ints& values);  // [1, 2]
std::string int_array(const Ints& values);  // array<i64: 1, 2>
// Any bytes as a string literal, so that a name from the user stays a name.
std::string string_literal(const std::string& text);
std::string location_suffix(const Location& location);

}  // namespace tx::stablehlo
