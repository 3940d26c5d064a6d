#include "ir/attributes.h"

#include "support/error.h"

namespace tx {

const Attributes& default_attributes(Op op) {
  static const Attributes defaults[] = {
#define TX_DEFAULT(op, ...) AttributesOf<Op::op>{},
      TX_OP_TABLE(TX_DEFAULT)
#undef TX_DEFAULT
  };
  return defaults[static_cast<int>(op)];
}

Shape* declared_shape(Attributes& attributes) {
  return std::visit(
      [](auto& own) -> Shape* {
        if constexpr (requires { own.shape; }) return &own.shape;
        if constexpr (requires { own.type; }) return &own.type.shape;
        return nullptr;
      },
      attributes);
}

std::vector<Size*> sizes_in(Attributes& attributes) {
  std::vector<Size*> sizes;
  const auto add = [&](Sizes& list) {
    for (Size& size : list) sizes.push_back(&size);
  };
  if (Shape* const shape = declared_shape(attributes)) add(*shape);
  if (auto* const slice = std::get_if<attr::Slice>(&attributes)) add(slice->starts);
  if (auto* const pad = std::get_if<attr::Pad>(&attributes)) add(pad->starts);
  if (auto* const parameter = std::get_if<attr::Parameter>(&attributes)) add(parameter->strides);
  if (auto* const formula = std::get_if<attr::Formula>(&attributes)) sizes.push_back(&formula->size);
  if (auto* const data = std::get_if<attr::Data>(&attributes); data && data->size) sizes.push_back(&*data->size);
  return sizes;
}

Ints& in_bounds_of(Attributes& attributes) {
  return std::visit(
      [](auto& own) -> Ints& {
        if constexpr (requires { own.in_bounds; }) return own.in_bounds;
        throw InternalError("bug in torch_ext: an op without indices is said to be in bounds");
      },
      attributes);
}

}  // namespace tx
