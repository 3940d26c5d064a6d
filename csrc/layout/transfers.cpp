#include "layout/transfers.h"

#include <algorithm>

namespace tx::layout {
namespace {

int64_t elements_inside(const IndexMap::Axis& axis, int64_t level) {
  int64_t elements = 1;
  for (size_t k = level + 1; k < axis.extents.size(); ++k) elements *= axis.extents[k];
  return elements;
}

// Joins each run with the one before it where it can.
class Merger {
 public:
  explicit Merger(const std::function<void(const Transfer&)>& visit) : visit_(visit) {}

  void add(const Transfer& next) {
    if (next.source == open_.source + open_.bytes && next.destination == open_.destination + open_.bytes) {
      open_.bytes += next.bytes;
      return;
    }
    flush();
    open_ = next;
  }

  void flush() {
    if (open_.bytes > 0) visit_(open_);
  }

 private:
  const std::function<void(const Transfer&)>& visit_;
  Transfer open_{0, 0, 0};
};

}  // namespace

bool advance(Ints& index, const Ints& extents) {
  for (size_t dim = index.size(); dim-- > 0; index[dim] = 0) {
    if (++index[dim] < extents[dim]) return true;
  }
  return false;
}

IndexMap Arrangement::map(const Ints& shape) const {
  if (layout) return Geometry(*layout, shape).map();
  return IndexMap::strided(with_rank_two(shape), strides_with_rank_two(strides));
}

Stream::Stream(const Streaming& streaming, const Arrangement& source)
    : geometry_(streaming.pieces),
      source_(source.map(streaming.pieces.shape)),
      element_bytes_(size_of(streaming.pieces.dtype)),
      multicast_axis_(streaming.multicast_axis),
      group_grid_(geometry_.grid()),
      moves_whole_pieces_(is_laid_out_alike(source)) {
  const Tiles shard = geometry_.shard_tiles();
  const int64_t held = Geometry(streaming.storage).shard_tiles().total();
  const bool has_one_piece = shard.total() <= held && (multicast_axis_ < 0 || group_grid_[multicast_axis_] == 1);
  slots_ = held >= 2 && !has_one_piece ? 2 : 1;
  Tiles piece = shard;
  for (int64_t axis = geometry_.rank() - 1, room = held / slots_; axis >= 0; room /= piece[axis--]) {
    piece.counts[axis] = std::min(shard[axis], room);
  }

  const Layout& layout = *streaming.pieces.layout;
  const Ints slot = geometry_.in_scalars(piece).counts;
  const Layout slot_layout{
      .grid = Ints(with_rank_two(slot).size(), 1), .tile = layout.tile, .collapse = {}, .faces = layout.faces};
  slot_type_ = {streaming.pieces.dtype, slot, shared(slot_layout)};
  slot_bytes_ = slot_type_.bytes();
  slot_map_ = Geometry(slot_type_).map();
  slot_map_.axes.erase(slot_map_.axes.begin(), slot_map_.axes.end() - geometry_.rank());

  for (int64_t axis = 0; axis < geometry_.rank(); ++axis) {
    cuts_.emplace_back();
    for (int64_t k = 0; geometry_.filled(axis, k) > 0; ++k) cuts_.back().push_back(cut(axis, k));
    group_grid_[axis] = axis == multicast_axis_ ? 1 : std::ssize(cuts_.back());
  }
}

// Then a piece is one stretch of the source.
bool Stream::is_laid_out_alike(const Arrangement& source) const {
  if (source.layout) {
    const Geometry own(*source.layout, geometry_.shape());
    return own.map() == geometry_.map() && own.grid() == geometry_.grid() &&
           own.tile().counts == geometry_.tile().counts && own.face().counts == geometry_.face().counts;
  }
  if (geometry_.tile().total() > 1 || product(geometry_.grid()) > geometry_.grid()[0]) return false;
  const Ints strides = strides_with_rank_two(source.strides);
  Ints ordered_shape, ordered_strides;
  for (const int64_t dim : geometry_.order()) {
    ordered_shape.push_back(geometry_.shape()[dim]);
    ordered_strides.push_back(strides[dim]);
  }
  return is_dense(ordered_shape, ordered_strides);
}

// Without tiles a cut may fall anywhere, so it is put where the piece is a box of the logical shape.
std::vector<Span> Stream::cut(int64_t axis, int64_t position) const {
  const int64_t most = slot_type_.shape[axis], filled = geometry_.filled(axis, position);
  const int64_t first = position * geometry_.shard()[axis];
  std::vector<Span> spans;
  for (int64_t begin = first; begin < first + filled; begin += spans.back().extent) {
    Span& span = spans.emplace_back(Span{begin, std::min(most, first + filled - begin)});
    if (filled <= most || geometry_.tile()[axis] > 1) continue;
    const Segment segment = largest_segment(axis, span);
    span.extent = segment.count * elements_inside(geometry_.map().axes[axis], segment.level);
  }
  return spans;
}

Segment Stream::largest_segment(int64_t axis, Span span) const {
  const IndexMap::Axis& joined = geometry_.map().axes[axis];
  for (int64_t level = 0;; ++level) {
    const int64_t inside = elements_inside(joined, level), extent = joined.extents[level];
    if (span.begin % inside != 0 || inside > span.extent) continue;
    return {span.begin, level, std::min(span.extent / inside, extent - span.begin / inside % extent)};
  }
}

std::vector<Segment> Stream::segments(int64_t axis, Span span) const {
  std::vector<Segment> segments;
  while (span.extent > 0) {
    const Segment& segment = segments.emplace_back(largest_segment(axis, span));
    const int64_t extent = segment.count * elements_inside(geometry_.map().axes[axis], segment.level);
    span = {span.begin + extent, span.extent - extent};
  }
  return segments;
}

std::vector<Ints> Stream::cores_of(int64_t group) const {
  Ints core(geometry_.rank());
  for (size_t axis = core.size(); axis-- > 0; group /= group_grid_[axis]) core[axis] = group % group_grid_[axis];
  std::vector<Ints> cores = {core};
  while (multicast_axis_ >= 0 && ++core[multicast_axis_] < geometry_.grid()[multicast_axis_]) cores.push_back(core);
  return cores;
}

void Stream::for_each_piece(int64_t group, const std::function<void(const Piece&)>& visit) const {
  const int64_t rank = geometry_.rank();
  int64_t count = 0;
  for (const Ints& shard : cores_of(group)) {
    if (multicast_axis_ >= 0 && shard[multicast_axis_] >= std::ssize(cuts_[multicast_axis_])) break;
    Piece piece{shard, std::vector<Span>(rank)};
    Ints counts, index(rank, 0);
    for (int64_t axis = 0; axis < rank; ++axis) counts.push_back(std::ssize(cuts_[axis][shard[axis]]));
    do {
      for (int64_t axis = 0; axis < rank; ++axis) piece.box[axis] = cuts_[axis][shard[axis]][index[axis]];
      piece.slot_offset = count++ % slots_ * slot_bytes_;
      visit(piece);
    } while (advance(index, counts));
  }
}

// From its first tile to its last, with the padding between.
Transfer Stream::whole_piece(const Piece& piece) const {
  int64_t first = 0, last_tile = 0;
  for (int64_t axis = 0; axis < geometry_.rank(); ++axis) {
    const int64_t tile = geometry_.tile()[axis];
    first += geometry_.map().axes[axis].run_at(piece.box[axis].begin).offset;
    last_tile += slot_map_.axes[axis].run_at((piece.box[axis].extent - 1) / tile * tile).offset;
  }
  return {first * element_bytes_, piece.slot_offset, (last_tile + geometry_.tile().total()) * element_bytes_};
}

void Stream::for_each_transfer(const Piece& piece, const std::function<void(const Transfer&)>& visit) const {
  if (moves_whole_pieces_) return visit(whole_piece(piece));

  // The piece is walked as the slot holds it: tile by tile, face by face, and row by row. Without tiles, a row of the
  // piece serves as a tile.
  const int64_t rank = geometry_.rank(), last = rank - 1;
  Ints tile = geometry_.tile().counts, face = geometry_.face().counts, counts(3 * rank);
  if (geometry_.tile().total() == 1) tile[last] = face[last] = piece.box[last].extent;
  for (int64_t axis = 0; axis < rank; ++axis) {
    counts[axis] = ceil_div(piece.box[axis].extent, tile[axis]);
    counts[rank + axis] = tile[axis] / face[axis];
    counts[2 * rank + axis] = axis == last ? 1 : face[axis];
  }
  const std::vector<IndexMap::Axis>& axes = geometry_.map().axes;
  Merger merger(visit);
  Ints digits(3 * rank, 0), index(geometry_.shape().size());
  do {
    int64_t destination = 0, column = 0;
    bool has_data = true;
    for (int64_t axis = 0; axis < rank && has_data; ++axis) {
      column = digits[axis] * tile[axis] + digits[rank + axis] * face[axis] + digits[2 * rank + axis];
      has_data = column < piece.box[axis].extent;
      destination += slot_map_.axes[axis].run_at(column).offset;
      axes[axis].split(piece.box[axis].begin + column, index);
    }
    for (int64_t left = has_data ? std::min(face[last], piece.box[last].extent - column) : 0; left > 0;) {
      const IndexMap::Run run = source_.run_along(index, axes[last].dims.back());
      const int64_t length = run.stride == 1 ? std::min(run.length, left) : 1;
      merger.add(
          {run.offset * element_bytes_, piece.slot_offset + destination * element_bytes_, length * element_bytes_});
      destination += length;
      column += length;
      left -= length;
      axes[last].split(piece.box[last].begin + column, index);
    }
  } while (advance(digits, counts));
  merger.flush();
}

}  // namespace tx::layout
