// A fallback that torch's C interface can make, without Python.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/type.h"

namespace tx::runtime {

struct DirectArgument {
  enum class Kind : uint8_t { Word, Operand, Text, List, Optional };

  Kind kind;
  int64_t word = 0;  // the bits of a number, or the position of an operand
  std::string text;
  std::vector<DirectArgument> items;  // an optional has one or none
};

struct DirectCall {
  struct Slot {
    DType dtype;
    Ints shape, strides;
  };

  std::string name, overload;
  std::vector<DirectArgument> arguments;
  std::vector<Slot> operands, results;
};

}  // namespace tx::runtime
