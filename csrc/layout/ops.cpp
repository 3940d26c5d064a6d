#include "layout/ops.h"

#include "support/error.h"

namespace tx::layout {
namespace {

int64_t grid_axis(std::optional<int64_t> axis, const Ints& grid) {
  if (!axis) return -1;
  if (*axis < -std::ssize(grid) || *axis >= std::ssize(grid)) {
    throw RuleError(str("the grid [", join(grid), "] has no axis ", *axis));
  }
  return *axis < 0 ? *axis + std::ssize(grid) : *axis;
}

// The strides of a reshape, if it only splits dimensions or joins those that follow each other in memory.
std::optional<Ints> reshaped_strides(const Ints& from, const Ints& strides, const Ints& to) {
  Ints result(to.size(), 0);
  int64_t dim = std::ssize(from), left = 1, stride = 0;
  for (size_t k = to.size(); k-- > 0;) {
    while (left % to[k] != 0) {
      if (from[--dim] == 1) continue;
      if (left == 1) stride = strides[dim];
      if (strides[dim] != stride * left) return std::nullopt;
      left *= from[dim];
    }
    result[k] = stride;
    stride *= to[k];
    left /= to[k];
  }
  return result;
}

std::optional<StoredAt> through_view(const Node& view, StoredAt location) {
  if (view.op == Op::Reshape && view.type().shape == view.operands[0].shape()) return location;
  if (location.arrangement.layout) return std::nullopt;
  const Ints inner = location.arrangement.strides;
  Ints& strides = location.arrangement.strides = Ints(view.type().rank(), 0);
  if (view.op == Op::Reshape) {
    const std::optional<Ints> reshaped = reshaped_strides(view.operands[0].shape(), inner, view.type().shape);
    if (!reshaped) return std::nullopt;
    strides = *reshaped;
    return location;
  }
  for (size_t dim = 0; dim < inner.size(); ++dim) {
    if (view.op == Op::Transpose) strides[dim] = inner[view.as<attr::Transpose>().dims[dim]];
    if (view.op == Op::Broadcast) strides[view.as<attr::Broadcast>().dims[dim]] = inner[dim];
    if (view.op == Op::Slice) {
      strides[dim] = inner[dim] * view.as<attr::Slice>().steps[dim];
      location.offset += inner[dim] * view.as<attr::Slice>().starts[dim];
    }
  }
  return location;
}

}  // namespace

Change stream_of(const Type& source, const StreamRequest& request) {
  const Layout own = layout_of(source), storage = layout_of(request.storage);
  Layout result = request.view.value_or(own), pieces = result;
  const int64_t reduced = grid_axis(request.reduced_axis, result.grid);
  const auto has_shards = [&](const Layout& layout) {
    return layout.grid.size() == result.grid.size() && (reduced < 0 ? product(layout.grid) : layout.grid[reduced]) > 1;
  };
  // A view that already has one shard along the reduced axis describes the result.
  if (reduced >= 0 && !has_shards(pieces) && has_shards(own)) pieces = own;
  if (!has_shards(pieces) && has_shards(storage)) pieces.grid = storage.grid;
  // The tiles may change on the way into the storage, or on the way out of it.
  if (storage.tile == own.tile && storage.faces == own.faces)
    std::tie(pieces.tile, pieces.faces) = std::tie(own.tile, own.faces);

  const Streaming streaming{{source.dtype, source.shape, shared(pieces)},
                            request.storage,
                            grid_axis(request.multicast_axis, pieces.grid),
                            reduced};
  if (reduced >= 0) result.grid[reduced] = 1;
  const Ints shape = reduced >= 0 ? reduced_shape(streaming.pieces, reduced) : Ints(source.shape);
  return {Op::StreamLayout, source, {source.dtype, shape, shared(result)}, streaming};
}

Value emit(Builder& builder, const Value& source, const Change& change, Op combiner) {
  if (!change.streaming) return builder.emit(change.op, {source}, attr::Relayout{change.result});
  return builder.emit<Op::StreamLayout>({source},
                                        {change.result, std::make_shared<Streaming>(*change.streaming), combiner});
}

Value typed_as(Builder& builder, const Value& value, const Layout& layout) {
  const Value& source =
      value.op() == Op::Reshape && value.operand(0).shape() == value.shape() ? value.operand(0) : value;
  const bool is_stored = source.op() == Op::ToLayout || source.op() == Op::Data;
  if (is_stored && source.type().layout && *source.type().layout == layout) return value;
  return emit(builder, value, {Op::ToLayout, value.type(), {value.dtype(), value.shape(), shared(layout)}});
}

Value emit_raw(Builder& builder, const Value& value, const Layout& layout) {
  const int64_t elements = Geometry(layout, value.shape()).stored_elements();
  return builder.emit<Op::Raw>({value}, {.type = {value.dtype(), {elements}, shared(layout)}});
}

Value emit_from_raw(Builder& builder, const Value& raw, const Type& type) {
  return builder.emit<Op::FromRaw>({raw}, {.type = type});
}

std::optional<StoredAt> locate(const Value& value, const std::function<std::optional<Ints>(const Value&)>& strides_of) {
  const Node& node = *value.node;
  if (node.op == Op::ToLayout || (kind_of(node.op) == OpKind::Leaf && value.type().layout)) {
    return StoredAt{value, {value.type().layout}};
  }
  if (std::optional<Ints> strides = strides_of(value)) return StoredAt{value, {nullptr, std::move(*strides)}};
  switch (node.op) {
    case Op::FromRaw:
      if (!strides_of(node.operands[0])) return std::nullopt;
      return StoredAt{node.operands[0], {node.as<attr::Relayout>().type.layout}};
    case Op::ViewLayout:
    case Op::StreamLayout:
    case Op::Pull: return locate(node.operands[0], strides_of);
    case Op::Reshape:
    case Op::Transpose:
    case Op::Broadcast:
    case Op::Slice: {
      std::optional<StoredAt> inner = locate(node.operands[0], strides_of);
      return inner ? through_view(node, std::move(*inner)) : std::nullopt;
    }
    default: return std::nullopt;
  }
}

Arrangement recorded_arrangement(const Value& source) {
  const auto strides_of = [](const Value& value) -> std::optional<Ints> {
    const bool passes_on = value.op() == Op::StreamLayout && value.as<attr::Stream>().combiner == Op::Copy;
    if (kind_of(value.op()) == OpKind::View || passes_on) return std::nullopt;
    const Sizes strides = value.op() == Op::Data        ? value.as<attr::Data>().strides
                          : value.op() == Op::Parameter ? value.as<attr::Parameter>().strides
                                                        : Sizes();
    return strides.empty() ? dense_strides(value.shape()) : strides;
  };
  const std::optional<StoredAt> location = locate(source, strides_of);
  return location ? location->arrangement : Arrangement{nullptr, dense_strides(source.shape())};
}

Stream planned_stream(const Value& stream) {
  TX_ASSERT(is_stream(*stream.node), name_of(stream.op()), " has no transfers");
  return {*stream.as<attr::Stream>().streaming, recorded_arrangement(stream.operand(0))};
}

bool has_layouts(const Computation& computation) {
  bool found = false;
  for_each_node(computation.body, [&](const NodePtr& node) { found |= layout_in(*node) || is_stream(*node); });
  return found;
}

bool takes_local_memory(const Node& node) {
  const auto is_local = [](const LayoutPtr& layout) { return layout && layout->memory == MemorySpace::Local; };
  if (is_stream(node)) return is_local(node.as<attr::Stream>().streaming->storage.layout);
  return is_local(layout_in(node)) && kind_of(node.op) != OpKind::View;
}

Values in_local_memory(const Values& values) { return matching_nodes(values, takes_local_memory); }

bool is_streamed(const Value& value) {
  const Op op = value.op();
  if (op == Op::Pull || op == Op::StreamLayout) return value.as<attr::Stream>().combiner == Op::Copy;
  const bool keeps_all = op == Op::Transpose || op == Op::Reshape || op == Op::Broadcast || op == Op::ViewLayout;
  return keeps_all && is_streamed(value.operand(0));
}

}  // namespace tx::layout
