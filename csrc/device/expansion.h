// What one op records for operands of given types. It is found once, on stand-ins, and then serves every such call.
#pragma once

#include "ir/builder.h"

namespace tx::device {

struct Expansion {
  // A storage that the op makes, or writes.
  struct Product {
    Value value;
    Ints strides;
    int input = -1;  // the one that it writes
  };

  // A leaf that holds `probes[k]` stands for number k of a call. Null if that leaves one unused, or if the nodes read
  // memory that is no input.
  static std::shared_ptr<const Expansion> create(Values inputs, std::vector<Product> products,
                                                 const std::vector<NodePtr>& effects,
                                                 const std::vector<double>& probes);

  uint64_t id = 0;  // no other has it
  Values inputs;
  std::vector<Product> products;
  Region body;
  std::unordered_map<const Node*, int> numbers;
  bool has_effects = false;
  bool needs_host = false;  // to call Python, or to hear Ctrl-C in a loop

  // The bits of one of its leaves, in a call with these numbers.
  Bits bits_of_leaf(const Node& leaf, const double* given) const;
};

// The nodes of one call.
struct Instance {
  Values products;
  std::vector<NodePtr> effects;
  std::vector<std::pair<Value, int>> leaves;  // each with the number that it holds, if it holds one
};

Instance instantiate(const Expansion& expansion, const Values& operands, const double* numbers, const Location& line);

}  // namespace tx::device
