#include "layout/parts.h"

#include <algorithm>

namespace tx::layout {

Parts::Parts(const Stream& stream, bool is_collapsed)
    : stream_(stream), is_collapsed_(is_collapsed), shapes_(stream.geometry().rank()) {
  for (int64_t axis = 0; axis < std::ssize(shapes_); ++axis) {
    for (const std::vector<Span>& spans : stream.cuts(axis)) {
      for (const Span span : spans) {
        for (const Segment& segment : segments(axis, span)) {
          if (find_shape(axis, segment) == std::ssize(shapes_[axis])) shapes_[axis].push_back(segment);
        }
      }
    }
  }
}

std::vector<Segment> Parts::segments(int64_t axis, Span span) const {
  return is_collapsed_ ? std::vector<Segment>{{span.begin, 0, span.extent}} : stream_.segments(axis, span);
}

int64_t Parts::find_shape(int64_t axis, const Segment& segment) const {
  const auto is_alike = [&](const Segment& known) {
    return known.level == segment.level && known.count == segment.count;
  };
  return std::ranges::find_if(shapes_[axis], is_alike) - shapes_[axis].begin();
}

int64_t Parts::variants() const {
  int64_t count = 1;
  for (const std::vector<Segment>& shapes : shapes_) count *= std::ssize(shapes);
  return count;
}

std::vector<Segment> Parts::shape_of(int64_t variant) const {
  std::vector<Segment> shape(shapes_.size());
  for (size_t axis = shape.size(); axis-- > 0; variant /= std::ssize(shapes_[axis])) {
    shape[axis] = shapes_[axis][variant % std::ssize(shapes_[axis])];
  }
  return shape;
}

void Parts::for_each(const Piece& piece, const std::function<void(int64_t, const Ints&)>& visit) const {
  const Geometry& geometry = stream_.geometry();
  std::vector<std::vector<Segment>> by_axis;
  Ints counts, choice(geometry.rank(), 0), position(position_size()), index(geometry.shape().size());
  for (int64_t axis = 0; axis < geometry.rank(); ++axis) {
    counts.push_back(std::ssize(by_axis.emplace_back(segments(axis, piece.box[axis]))));
  }
  do {
    int64_t variant = 0;
    for (int64_t axis = 0; axis < geometry.rank(); ++axis) {
      const Segment& segment = by_axis[axis][choice[axis]];
      variant = variant * std::ssize(shapes_[axis]) + find_shape(axis, segment);
      position[shard(axis)] = piece.shard[axis];
      position[start_in_shard(axis)] = segment.begin - piece.shard[axis] * geometry.shard()[axis];
      position[start_in_piece(axis)] = segment.begin - piece.box[axis].begin;
      geometry.map().axes[axis].split(segment.begin, index);
    }
    std::ranges::copy(index, position.begin() + origin(0));
    visit(variant, position);
  } while (advance(choice, counts));
}

}  // namespace tx::layout
