#include "layout/description.h"

namespace tx::layout {

void DescriptionWriter::add(const Ints& list) {
  add(std::ssize(list));
  numbers.insert(numbers.end(), list.begin(), list.end());
}

Ints DescriptionReader::list() {
  const int64_t count = number();
  next_ += count;
  return {next_ - count, next_};
}

void DescriptionWriter::add(const LayoutPtr& layout) {
  add(int64_t{layout != nullptr});
  if (!layout) return;
  for (const Ints* list : {&layout->grid, &layout->tile, &layout->faces, &layout->permute}) add(*list);
  add(static_cast<int64_t>(layout->memory));
  add(static_cast<int64_t>(layout->pad));
  add(std::ssize(layout->collapse));
  for (const auto& [begin, end] : layout->collapse) numbers.insert(numbers.end(), {begin, end});
}

LayoutPtr DescriptionReader::layout() {
  if (!number()) return nullptr;
  Layout layout;
  for (Ints* field : {&layout.grid, &layout.tile, &layout.faces, &layout.permute}) *field = list();
  layout.memory = static_cast<MemorySpace>(number());
  layout.pad = static_cast<Padding>(number());
  layout.collapse.resize(number());
  for (auto& range : layout.collapse) range = {number(), number()};
  return shared(std::move(layout));
}

void DescriptionWriter::add(const Type& type) {
  add(static_cast<int64_t>(type.dtype));
  add(type.shape);
  add(type.layout);
}

Type DescriptionReader::type() { return {static_cast<DType>(number()), list(), layout()}; }

void DescriptionWriter::add(const Streaming& streaming, const Arrangement& source) {
  add(streaming.pieces);
  add(streaming.storage);
  add(streaming.multicast_axis);
  add(source.layout);
  add(source.strides);
}

Stream DescriptionReader::stream() { return {Streaming{type(), type(), number()}, Arrangement{layout(), list()}}; }

}  // namespace tx::layout
