// A stream's list of transfers. The runtime and `transfers(t)` both get it from here, piece by piece, so that a long
// list never has to be held in memory.
//
// Each core's shard is cut into pieces of whole tiles that fill one slot of the storage, the last axis first:
//
//   shard          storage
//   +-------+      +-------+-------+
//   | 0 0 0 |      | 0 0 0 | 1 1 1 |     the pieces take the slots in turn
//   | 1 1 1 |      +-------+-------+
//   | 2 2 2 |        slot 0  slot 1
//   +-------+
#pragma once

#include <functional>

#include "layout/geometry.h"

namespace tx::layout {

// How memory holds a tensor: in a layout if there is one, else with these strides.
struct Arrangement {
  LayoutPtr layout;
  Ints strides;

  IndexMap map(const Ints& shape) const;
};

// In bytes: from the source's first element, and from the start of a core's storage.
struct Transfer {
  int64_t source, destination, bytes;
};

// Coordinates [begin, begin + extent) of a collapsed axis.
struct Span {
  int64_t begin, extent;
  bool operator==(const Span&) const = default;
};

// A part of a span that is a box of the axis's logical dimensions: `count` along the one at `level`, one along those
// outside it, and the whole of those inside.
struct Segment {
  int64_t begin, level, count;
};

struct Piece {
  Ints shard;  // its position in the grid
  std::vector<Span> box;
  int64_t slot_offset;  // in bytes
};

class Stream {
 public:
  Stream(const Streaming& streaming, const Arrangement& source);

  const Geometry& geometry() const { return geometry_; }
  // A slot holds a tensor of this type, and a piece lies at its start.
  const Type& slot_type() const { return slot_type_; }
  int64_t storage_bytes() const { return slots_ * slot_bytes_; }

  // A group is one core, or with multicast those along its axis, which share each read.
  int64_t groups() const { return product(group_grid_); }
  std::vector<Ints> cores_of(int64_t group) const;
  void for_each_piece(int64_t group, const std::function<void(const Piece&)>& visit) const;
  // Those that bring in one piece. None continues the one before it in both source and destination.
  void for_each_transfer(const Piece& piece, const std::function<void(const Transfer&)>& visit) const;

  // The pieces along one axis, for each shard that has data.
  const std::vector<std::vector<Span>>& cuts(int64_t axis) const { return cuts_[axis]; }
  std::vector<Segment> segments(int64_t axis, Span span) const;

 private:
  Segment largest_segment(int64_t axis, Span span) const;
  std::vector<Span> cut(int64_t axis, int64_t position) const;
  bool is_laid_out_alike(const Arrangement& source) const;
  Transfer whole_piece(const Piece& piece) const;

  Geometry geometry_;
  IndexMap source_, slot_map_;
  int64_t element_bytes_, multicast_axis_, slots_, slot_bytes_;
  Type slot_type_;
  Ints group_grid_;
  std::vector<std::vector<std::vector<Span>>> cuts_;
  bool moves_whole_pieces_;
};

// Steps `index` through `extents` in row-major order. False once it has wrapped around.
bool advance(Ints& index, const Ints& extents);

}  // namespace tx::layout
