#include "lower/aten_call.h"

#include "ir/aten_arguments.h"

namespace tx::loop {

Sizes describe_aten_call(const Node& node) {
  Sizes words;
  const auto add_list = [&](const auto& items) {
    words.push_back(std::ssize(items));
    words.insert(words.end(), items.begin(), items.end());
  };
  const auto& attributes = node.as<attr::Aten>();
  add_list(attributes.name);
  words.insert(words.end(), {static_cast<int64_t>(node.type().dtype), node.type().elements(), attributes.result_count});
  add_list(attributes.kept);
  words.push_back(std::ssize(attributes.arguments));
  size_t next_operand = 0;
  for (const AtenArgument& argument : aten_arguments(node)) {
    Sizes numbers = argument.numbers;
    if (argument.kind == AtenArgument::Kind::Tensor) {
      const Type& type = node.operands.at(next_operand++).type();
      numbers = type.shape;
      numbers.insert(numbers.begin(), static_cast<int64_t>(type.dtype));
    }
    words.push_back(static_cast<int64_t>(argument.kind));
    add_list(numbers);
  }
  return words;
}

}  // namespace tx::loop
