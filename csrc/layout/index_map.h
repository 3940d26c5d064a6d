// From a logical index to an offset in memory.
//
// Each axis joins some logical dimensions into one coordinate, and splits that into digits: the shard, the tile in the
// shard, the face in the tile and the element in the face. The offset is the sum of every digit times its stride.
#pragma once

#include "ir/type.h"

namespace tx::layout {

struct IndexMap {
  // Its digit is what the levels before it leave of the coordinate, divided by `size`.
  struct Level {
    int64_t size, stride;
    bool operator==(const Level&) const = default;
  };

  // `length` coordinates whose offsets are evenly spaced.
  struct Run {
    int64_t offset, stride, length;
  };

  struct Axis {
    Ints dims;                  // logical dimensions, outermost first
    Ints extents;               // theirs
    std::vector<Level> levels;  // the last has size 1

    int64_t extent() const { return product(extents); }
    Run run_at(int64_t coordinate) const;
    // Writes the indices of its dimensions into `index`.
    void split(int64_t coordinate, Ints& index) const;
    int64_t coordinate_of(const Ints& index) const;
    bool operator==(const Axis&) const = default;
  };

  std::vector<Axis> axes;

  // A plain tensor's, with an axis for each dimension.
  static IndexMap strided(const Ints& shape, const Ints& strides);

  int64_t offset_of(const Ints& index) const;
  // The run that starts at `index` and goes along logical dimension `dim`.
  Run run_along(const Ints& index, int64_t dim) const;
  bool operator==(const IndexMap&) const = default;
};

}  // namespace tx::layout
