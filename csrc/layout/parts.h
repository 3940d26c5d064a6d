// How a stream's consumer goes through the pieces. A kernel has fixed extents, so there is a variant of it for each
// shape of part, and it reads where the part lies from a list of integers, the position.
#pragma once

#include "layout/transfers.h"

namespace tx::layout {

class Parts {
 public:
  // A consumer that works on the collapsed shape takes a piece as one part. Another takes boxes of the logical shape.
  Parts(const Stream& stream, bool is_collapsed);

  int64_t variants() const;
  // For each axis, a segment of the variant's shape.
  std::vector<Segment> shape_of(int64_t variant) const;
  void for_each(const Piece& piece, const std::function<void(int64_t variant, const Ints& position)>& visit) const;

  // Places in the position.
  static int64_t shard(int64_t axis) { return 3 * axis; }
  static int64_t start_in_shard(int64_t axis) { return 3 * axis + 1; }
  static int64_t start_in_piece(int64_t axis) { return 3 * axis + 2; }
  int64_t origin(int64_t dim) const { return 3 * stream_.geometry().rank() + dim; }
  int64_t position_size() const { return origin(std::ssize(stream_.geometry().shape())); }

 private:
  std::vector<Segment> segments(int64_t axis, Span span) const;
  int64_t find_shape(int64_t axis, const Segment& segment) const;

  const Stream& stream_;
  const bool is_collapsed_;
  std::vector<std::vector<Segment>> shapes_;  // by axis
};

}  // namespace tx::layout
