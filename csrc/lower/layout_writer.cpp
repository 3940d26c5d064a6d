#include "lower/layout_writer.h"

#include <algorithm>

#include "ir/type_rules.h"
#include "support/error.h"

namespace tx::loop {
namespace {

using layout::Parts;
using layout::Segment;
using layout::Stream;

// Each is a kernel to compile. Only tiles that straddle collapsed dimensions give more.
constexpr int64_t kMaxVariants = 32;
// A float32 total of more parts is kept in float64, so that its error does not grow with the stream's length.
constexpr int64_t kMaxNarrowParts = 64;
constexpr int64_t kMaxTotalsBytes = 16 << 20;

const Streaming& streaming_of(const Value& stream) { return *stream.as<attr::Stream>().streaming; }

std::string label_of(const std::string& what, const Node& node) {
  if (!node.location) return what;
  const std::string& file = node.location->file;
  return str(what, " (", file.substr(file.rfind('/') + 1), ":", node.location->line, ")");
}

std::string storage_label(const Value& stream) {
  return label_of("the storage " + streaming_of(stream).storage.text(), *stream.node);
}

// A variant's extent along each logical dimension.
Shape box_of(const layout::Geometry& geometry, const std::vector<Segment>& segments) {
  Shape box = geometry.shape();
  for (int64_t axis = 0; axis < geometry.rank(); ++axis) {
    const Ints& dims = geometry.map().axes[axis].dims;
    for (int64_t level = 0; level <= segments[axis].level; ++level) {
      box[dims[level]] = level == segments[axis].level ? segments[axis].count : 1;
    }
  }
  return box;
}

int64_t count_totals(const Ints& shard_strides, const Stream& stream) {
  int64_t count = 1;
  for (size_t axis = 0; axis < shard_strides.size(); ++axis) {
    if (shard_strides[axis]) count *= std::ssize(stream.cuts(axis));
  }
  return count;
}

bool can_go_by_pieces(const Nest& nest) {
  return nest.combiner == Op::Copy && nest.running_dim < 0 &&
         std::ranges::all_of(nest.displacements, [](const Displacement& part) { return part.index.shape().empty(); });
}

}  // namespace

LayoutWriter::~LayoutWriter() {
  for (const Value& value : lent_) places_.erase(value);
}

Place LayoutWriter::lend(const Value& value, Place place) {
  lent_.push_back(value);
  return places_[value] = std::move(place);
}

Place LayoutWriter::temporary(const Type& type) {
  return {writer_.temporary(type, /*is_in_loop=*/false), dense_strides(type.shape)};
}

Value LayoutWriter::scalar_at(BufferId position, int64_t offset) {
  const Value scalar = builder_.parameter({DType::Int64, {}}, 0, {});
  lend(scalar, {position, {}, offset});
  return scalar;
}

void LayoutWriter::fill(const Place& place, const Type& type, Op combiner) {
  const Value identity = builder_.constant(identity_of(combiner, type.dtype), type.dtype);
  writer_.launch({builder_.emit<Op::Broadcast>({identity}, {.shape = type.shape}), place}, places_, is_in_loop_);
}

layout::StoredAt LayoutWriter::locate(const Value& value, bool must_be_strided) {
  const auto strides_of = [&](const Value& stored) {
    const auto place = places_.find(stored);
    return place == places_.end() ? std::nullopt : std::optional(place->second.strides);
  };
  std::optional<layout::StoredAt> location = layout::locate(value, strides_of);
  if (!location || (must_be_strided && (location->arrangement.layout || layout::is_streamed(value)))) {
    const Place place = temporary(value.type());
    launch({value, place});
    location = {value, {nullptr, lend(value, place).strides}};
  }
  location->offset += places_.at(location->base).offset;
  return *location;
}

void LayoutWriter::write_raw(const Value& raw, BufferId buffer) {
  const Value& source = raw.operand(0);
  const Type type{source.dtype(), source.shape(), raw.as<attr::Relayout>().type.layout};
  writer_.count_as_local(buffer, layout::local_bytes(type), label_of(type.text(), *raw.node));
  if (source.type().layout) return;
  const auto [base, arrangement, offset] = locate(source, /*must_be_strided=*/true);
  writer_.append(Tile{buffer, {places_.at(base).buffer, arrangement.strides, offset}, type});
}

StreamInput LayoutWriter::input_of(const Value& stream) {
  const Streaming& streaming = streaming_of(stream);
  const auto [base, arrangement, offset] = locate(stream.operand(0), /*must_be_strided=*/false);
  return {places_.at(base).buffer, offset, arrangement, streaming};
}

Value LayoutWriter::slot_of(const StreamInput& input, const Stream& stream) {
  const Type& type = stream.slot_type();
  const Value slot = builder_.parameter({type.dtype, {type.elements()}}, 0, {});
  lend(slot, {input.storage, {1}});
  return layout::emit_from_raw(builder_, slot, type);
}

void LayoutWriter::launch(const Nest& nest) {
  const bool is_limited = std::ranges::any_of(nest.limits, [](const Value& limit) { return bool(limit.node); });
  if (is_limited || StreamReads(nest.value, places_).reads().empty()) return writer_.launch(nest, places_, is_in_loop_);
  if (nest.reduction && nest.reduction != nest.value.node.get()) {
    // What follows the reduction must wait for the last piece.
    const Value reduction{NodePtr(nest.value.node, nest.reduction)};
    const Place place = temporary(reduction.type());
    launch({reduction, place, nest.reduction});
    lend(reduction, place);
    return launch({nest.value, nest.destination, nullptr, nest.displacements, nest.combiner, nest.running_dim});
  }

  const Value& root = nest.reduction ? nest.reduction->operands[0] : nest.value;
  std::vector<StreamReads::Read> reads = StreamReads(root, places_).reads();
  std::ranges::stable_sort(reads, std::greater<>(), [](const auto& read) { return read.pull.type().bytes(); });
  // The largest sets the pace, and those that are cut like it keep in step.
  Values pulls;
  LoopDims pace;
  StreamedLaunch streamed;
  for (const auto& [pull, dims] : reads) {
    const bool fits = dims && can_go_by_pieces(nest) &&
                      (pulls.empty() ? Parts(layout::planned_stream(pull), false).variants() <= kMaxVariants
                                     : *dims == pace && streaming_of(pull).text() == streaming_of(pulls[0]).text());
    if (fits) {
      pace = *dims;
      pulls.push_back(pull);
      streamed.inputs.push_back(input_of(pull));
    } else if (pull.type().bytes() <= layout::kMaxAssembledBytes && pull.type().elements() <= root.type().elements()) {
      lend(pull, assemble(pull, pull.dtype()));
    }
  }
  if (pulls.empty()) return writer_.launch(nest, places_, is_in_loop_);
  launch_by_pieces(nest, pulls, pace, std::move(streamed));
}

// Copies the pieces to a new buffer, or joins them there. The buffer has the dimensions in the order of the layout.
Place LayoutWriter::assemble(const Value& value, DType dtype) {
  const Op combiner = value.as<attr::Stream>().combiner;
  const int64_t reduced_axis = streaming_of(value).reduced_axis;
  StreamedLaunch streamed{.inputs = {input_of(value)}, .is_collapsed = true, .is_serial = reduced_axis >= 0};
  StreamInput& input = streamed.inputs[0];
  const Stream stream(input.streaming, input.arrangement);
  const layout::Geometry& geometry = stream.geometry();
  const Parts parts(stream, streamed.is_collapsed);
  input.storage = writer_.local(input.streaming.storage, stream.storage_bytes(), storage_label(value));
  streamed.position = writer_.local({DType::Int64, {parts.position_size()}}, 0, "");

  Type whole{dtype, geometry.collapsed().counts};
  if (reduced_axis >= 0) whole.shape[reduced_axis] = geometry.shard()[reduced_axis];
  Place place = temporary(whole);
  if (reduced_axis >= 0) fill(place, whole, combiner);
  Nest nest{.destination = place, .combiner = combiner};
  for (int64_t axis = 0; axis < geometry.rank(); ++axis) {
    const int64_t stride = place.strides[axis], shard = geometry.shard()[axis];
    nest.displacements.push_back({scalar_at(streamed.position, Parts::start_in_shard(axis)), shard - 1, stride});
    if (axis == reduced_axis) continue;
    nest.displacements.push_back(
        {scalar_at(streamed.position, Parts::shard(axis)), geometry.grid()[axis] - 1, stride * shard});
  }
  const Value slot = slot_of(input, stream);
  for (int64_t variant = 0; variant < parts.variants(); ++variant) {
    attr::Slice part{.starts = Ints(geometry.rank(), 0), .steps = Ints(geometry.rank(), 1)};
    for (const Segment& segment : parts.shape_of(variant)) part.shape.push_back(segment.count);
    nest.value = builder_.emit(Op::Slice, {slot}, part);
    if (dtype != slot.dtype()) nest.value = builder_.emit<Op::Convert>({nest.value}, {.dtype = dtype});
    streamed.variants.push_back(writer_.prepare(nest, places_));
  }
  writer_.append(std::move(streamed));

  const Shape shape = layout::with_rank_two(value.shape());
  place.strides.resize(shape.size());
  for (int64_t k = std::ssize(shape) - 1, stride = 1; k >= 0; stride *= shape[geometry.order()[k--]]) {
    place.strides[geometry.order()[k]] = stride;
  }
  place.strides.erase(place.strides.begin(), place.strides.end() - value.type().rank());
  return place;
}

void LayoutWriter::write_reducing_stream(const Value& stream, BufferId buffer) {
  const DType dtype = is_opaque(stream.dtype()) ? DType::Float32 : stream.dtype();
  Value totals = builder_.parameter({dtype, stream.shape()}, 0, {});
  lend(totals, assemble(stream, dtype));
  if (dtype != stream.dtype()) totals = builder_.emit<Op::Convert>({totals}, {.dtype = stream.dtype()});
  writer_.launch({totals, {buffer, dense_strides(stream.shape())}}, places_, is_in_loop_);
}

// Cores that add to the same results each get totals of their own, so the bits do not depend on the threads.
LayoutWriter::Totals LayoutWriter::totals_for(const Nest& nest, const Stream& stream, const Parts& parts,
                                              const LoopDims& dims) {
  const layout::Geometry& geometry = stream.geometry();
  const Type& type = nest.value.type();
  Totals totals{nest.destination, type.dtype, Op::Copy, Ints(geometry.rank(), 0)};
  if (!nest.reduction) return totals;
  const auto is_reduced = [&](int64_t dim) { return contains(nest.reduction->as<attr::Reduce>().dims, dims[dim]); };
  int64_t most_parts = 1;
  for (int64_t variant = 0; variant < parts.variants(); ++variant) {
    const Shape box = box_of(geometry, parts.shape_of(variant));
    int64_t count = 1;
    for (size_t dim = 0; dim < box.size(); ++dim)
      count *= is_reduced(dim) ? ceil_div(geometry.shape()[dim], box[dim]) : 1;
    most_parts = std::max(most_parts, count);
  }
  if (most_parts == 1) return totals;

  totals.combiner = nest.reduction->as<attr::Reduce>().combiner;
  int64_t elements = type.elements();
  for (int64_t axis = 0; axis < geometry.rank(); ++axis) {
    if (stream.cuts(axis).size() == 1 || std::ranges::none_of(geometry.map().axes[axis].dims, is_reduced)) continue;
    totals.shard_strides[axis] = elements;
    elements *= std::ssize(stream.cuts(axis));
  }
  const auto is_affordable = [&] { return elements * size_of(DType::Float64) <= kMaxTotalsBytes; };
  if (elements > type.elements() && !is_affordable()) {
    totals.is_serial = true;
    std::ranges::fill(totals.shard_strides, 0);
    elements = type.elements();
  }
  if (totals.combiner == Op::Add && type.dtype == DType::Float32 && most_parts > kMaxNarrowParts && is_affordable()) {
    totals.dtype = DType::Float64;
  }
  if (elements == type.elements() && totals.dtype == type.dtype && nest.displacements.empty()) {
    fill(totals.place, type, totals.combiner);
  } else {
    totals.place = temporary({totals.dtype, {elements}});
    fill(totals.place, {totals.dtype, {elements}}, totals.combiner);
    totals.place.strides = dense_strides(type.shape);
  }
  return totals;
}

void LayoutWriter::finish_totals(const Nest& nest, const Totals& totals, const Stream& stream) {
  Shape shape = nest.value.shape();
  shape.insert(shape.begin(), count_totals(totals.shard_strides, stream));
  const Value all = builder_.parameter({totals.dtype, shape}, 0, {});
  lend(all, {totals.place.buffer, dense_strides(shape)});
  const Value joined = builder_.emit<Op::Reduce>({all}, {.dims = {0}, .combiner = totals.combiner});
  const Value result =
      totals.dtype == nest.value.dtype() ? joined : builder_.emit<Op::Convert>({joined}, {.dtype = nest.value.dtype()});
  writer_.launch({result, nest.destination, joined.node.get(), nest.displacements}, places_, is_in_loop_);
}

void LayoutWriter::launch_by_pieces(const Nest& nest, const Values& pulls, const LoopDims& own_dims,
                                    StreamedLaunch streamed) {
  const Value& root = nest.reduction ? nest.reduction->operands[0] : nest.value;
  const Stream stream(streamed.inputs[0].streaming, streamed.inputs[0].arrangement);
  const layout::Geometry& geometry = stream.geometry();
  const Parts parts(stream, streamed.is_collapsed);
  LoopDims dims = own_dims;
  dims.insert(dims.begin(), geometry.shape().size() - dims.size(), -1);
  const BufferId position = streamed.position = writer_.local({DType::Int64, {parts.position_size()}}, 0, "");
  Values slots;
  for (size_t k = 0; k < pulls.size(); ++k) {
    StreamInput& input = streamed.inputs[k];
    input.storage = writer_.local(input.streaming.storage, stream.storage_bytes(), storage_label(pulls[k]));
    slots.push_back(slot_of(input, stream));
  }
  const Totals totals = totals_for(nest, stream, parts, dims);
  const bool is_direct = totals.place.buffer == nest.destination.buffer;
  streamed.is_serial = totals.is_serial;

  for (int64_t variant = 0; variant < parts.variants(); ++variant) {
    const Shape box = box_of(geometry, parts.shape_of(variant));
    LoopBox loops{root.shape(), Values(root.shape().size())};
    for (int64_t dim = 0; dim < std::ssize(box); ++dim) {
      if (box[dim] == geometry.shape()[dim]) continue;
      loops.extents[dims[dim]] = box[dim];
      loops.origins[dims[dim]] = scalar_at(position, parts.origin(dim));
    }

    Nest part{.destination = totals.place, .combiner = totals.combiner};
    if (is_direct) part.displacements = nest.displacements;
    Values starts;
    Shape collapsed, ordered;
    Ints inverse(box.size());
    for (int64_t axis = 0; axis < geometry.rank(); ++axis) {
      const Ints& joined = geometry.map().axes[axis].dims;
      starts.push_back(joined.size() > 1 ? scalar_at(position, Parts::start_in_piece(axis))
                                         : builder_.constant(0, DType::Int64));
      collapsed.push_back(1);
      for (const int64_t dim : joined) {
        collapsed.back() *= box[dim];
        inverse[dim] = std::ssize(ordered);
        ordered.push_back(box[dim]);
      }
      if (const int64_t stride = totals.shard_strides[axis]) {
        part.displacements.push_back({scalar_at(position, Parts::shard(axis)), geometry.grid()[axis] - 1, stride});
      }
    }
    ValueMap<Value> pieces;
    for (size_t k = 0; k < pulls.size(); ++k) {
      Values operands = starts;
      operands.insert(operands.begin(), slots[k]);
      Value piece = builder_.emit<Op::DynamicSlice>(std::move(operands), {.shape = collapsed});
      piece =
          builder_.emit<Op::Transpose>({builder_.emit<Op::Reshape>({piece}, {.shape = ordered})}, {.dims = inverse});
      pieces[pulls[k]] = builder_.emit<Op::Reshape>({piece}, {.shape = {box.end() - own_dims.size(), box.end()}});
    }

    part.value = restrict_to(builder_, root, loops, pieces, places_);
    if (nest.reduction) {
      part.value = builder_.emit(Op::Reduce, {part.value}, nest.reduction->attributes);
      part.reduction = part.value.node.get();
    }
    if (totals.dtype != part.value.dtype())
      part.value = builder_.emit<Op::Convert>({part.value}, {.dtype = totals.dtype});
    for (int64_t dim = 0, kept = 0; dim < root.type().rank(); ++dim) {
      if (nest.reduction && contains(nest.reduction->as<attr::Reduce>().dims, dim)) continue;
      const int64_t stride = totals.place.strides[kept++], highest = root.shape()[dim] - loops.extents[dim];
      if (highest > 0) part.displacements.push_back({loops.origins[dim], highest, stride});
    }
    streamed.variants.push_back(writer_.prepare(part, places_));
  }
  writer_.append(std::move(streamed));
  if (!is_direct) finish_totals(nest, totals, stream);
}

}  // namespace tx::loop
