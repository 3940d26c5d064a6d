#include "ir/aten_arguments.h"

#include <sstream>

#include "support/error.h"

namespace tx {
namespace {

AtenArgument parse(const std::string& text) {
  using Kind = AtenArgument::Kind;
  const size_t equals = text.find('=');
  TX_ASSERT(equals != std::string::npos && equals + 1 < text.size(), "a malformed argument for ATen: ", text);
  const std::string name = text.substr(0, equals), value = text.substr(equals + 1);
  if (value == "Tensor") return {name, Kind::Tensor};
  if (value == "None") return {name, Kind::None};
  if (value[0] == '\'') return {name, Kind::String, Ints(value.begin() + 1, value.end() - 1)};
  if (value[0] != '[') return {name, Kind::Integer, {std::stoll(value)}};
  Ints numbers;
  std::istringstream rest(value);
  char separator;
  for (int64_t number; rest >> separator >> number;) numbers.push_back(number);
  return {name, Kind::List, numbers};
}

}  // namespace

std::vector<AtenArgument> aten_arguments(const Node& node) {
  std::vector<AtenArgument> arguments;
  for (const std::string& text : node.as<attr::Aten>().arguments) arguments.push_back(parse(text));
  return arguments;
}

}  // namespace tx
