// What a layout makes of one shape.
//
//   logical 3x64x128 ─collapse─▶ 192x128 ─grid 3x2─▶ shards of 64x64 scalars ─tile 32x32─▶ shards of 2x2 tiles
//
// Memory holds the shards in row-major order, a shard its tiles, a tile its faces, and a face its elements.
#pragma once

#include "ir/layout.h"
#include "layout/index_map.h"

namespace tx::layout {

// Extents counted in scalars and in tiles have types of their own, and only Geometry converts between them. Where
// there is no tile, and along the axes before the last two, a tile is one scalar long.
template <class Unit>
struct Extents {
  Ints counts;

  int64_t operator[](size_t axis) const { return counts[axis]; }
  int64_t total() const { return product(counts); }
};
using Scalars = Extents<struct ScalarUnit>;
using Tiles = Extents<struct TileUnit>;

// Throws RuleError for what is wrong whatever the shape.
void verify(const Layout& layout);

// A rank below 2 gains leading 1s. Dimensions are numbered in this shape throughout csrc/layout.
Ints with_rank_two(Ints shape);
Ints strides_with_rank_two(Ints strides);

class Geometry {
 public:
  // Throws RuleError if the layout does not apply to the shape.
  Geometry(const Layout& layout, const Ints& shape);
  explicit Geometry(const Type& type) : Geometry(layout_of(type), type.shape) {}

  int64_t rank() const { return std::ssize(grid_); }
  const Ints& shape() const { return shape_; }
  const Ints& order() const { return order_; }  // the logical dimensions after `permute`
  const Ints& grid() const { return grid_; }
  const Scalars& collapsed() const { return collapsed_; }
  const Scalars& shard() const { return shard_; }  // before padding to tiles
  const Scalars& tile() const { return tile_; }
  const Scalars& face() const { return face_; }

  Tiles in_tiles(const Scalars& scalars) const;  // rounds up
  Scalars in_scalars(const Tiles& tiles) const;
  Tiles shard_tiles() const { return in_tiles(shard_); }
  int64_t shard_elements() const { return in_scalars(shard_tiles()).total(); }  // padding included
  int64_t stored_elements() const { return product(grid_) * shard_elements(); }
  // How much of the shard at `position` on an axis is data. The last ones may be short, or empty.
  int64_t filled(int64_t axis, int64_t position) const;

  const IndexMap& map() const { return map_; }

 private:
  void add_levels();

  Ints shape_;
  Ints order_, grid_;
  Scalars collapsed_, shard_, tile_, face_;
  IndexMap map_;
};

// What a tensor takes of each core's local memory.
int64_t local_bytes(const Type& type);

}  // namespace tx::layout
