#include "lower/aten_call.h"

#include "ir/aten_arguments.h"

namespace tx::loop {

Ints describe_aten_call(const Node& node) {
  Ints words;
  const auto add_list = [&](const auto& items) {
    words.push_back(std::ssize(items));
    words.insert(words.end(), items.begin(), items.end());
  };
  const Attributes& attributes = node.attributes;
  add_list(attributes.name);
  words.insert(words.end(), {static_cast<int64_t>(node.type().dtype), node.type().elements(), attributes.number});
  add_list(attributes.dims);
  words.push_back(std::ssize(attributes.texts));
  size_t next_operand = 0;
  for (AtenArgument& argument : aten_arguments(attributes)) {
    if (argument.kind == AtenArgument::Kind::Tensor) {
      const Type& type = node.operands.at(next_operand++).type();
      argument.numbers = type.shape;
      argument.numbers.insert(argument.numbers.begin(), static_cast<int64_t>(type.dtype));
    }
    words.push_back(static_cast<int64_t>(argument.kind));
    add_list(argument.numbers);
  }
  return words;
}

}  // namespace tx::loop
