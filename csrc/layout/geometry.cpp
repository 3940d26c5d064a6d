#include "layout/geometry.h"

#include <algorithm>

#include "support/error.h"

namespace tx::layout {
namespace {

// Far above any memory, and low enough that a count of bytes cannot overflow.
constexpr double kMaxElements = 0x1p52;

bool are_positive(const Ints& sizes) {
  return std::ranges::all_of(sizes, [](int64_t size) { return size > 0; });
}

double rough_product(const Ints& sizes) {
  double total = 1;
  for (const int64_t size : sizes) total *= static_cast<double>(size);
  return total;
}

// The number of dimensions that each collapsed axis joins.
Ints group_sizes(const Layout& layout, const Ints& shape, int64_t rank) {
  auto ranges = layout.collapse;
  for (auto& [begin, end] : ranges) {
    const std::string given = str("(", begin, ", ", end, ")");
    for (int64_t* edge : {&begin, &end}) *edge += *edge < 0 ? rank : 0;
    if (begin < 0 || end > rank || begin >= end) {
      throw RuleError(str("the collapse range ", given, " is empty or lies outside the ", rank,
                          " dimensions of shape [", join(shape), "]"));
    }
  }
  std::ranges::sort(ranges);
  Ints sizes;
  int64_t next = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin < next) {
      throw RuleError(str("the collapse ranges of ", layout.text(), " overlap for shape [", join(shape), "]"));
    }
    sizes.insert(sizes.end(), begin - next, 1);
    sizes.push_back(end - begin);
    next = end;
  }
  sizes.insert(sizes.end(), rank - next, 1);
  return sizes;
}

}  // namespace

void verify(const Layout& layout) {
  for (const auto& [name, sizes] :
       {std::pair{"grid", &layout.grid}, {"tile", &layout.tile}, {"faces", &layout.faces}}) {
    if (!are_positive(*sizes))
      throw RuleError(str("the sizes of ", name, " must be positive, but are [", join(*sizes), "]"));
    if (rough_product(*sizes) > kMaxElements)
      throw RuleError(str("the sizes of ", name, ", [", join(*sizes), "], overflow"));
    if (sizes != &layout.grid && !sizes->empty() && sizes->size() != 2) {
      throw RuleError(str(name, " must be rows and columns, but is [", join(*sizes), "]"));
    }
  }
  if (layout.grid.empty()) throw RuleError("a grid needs at least one axis");
  const Ints &tile = layout.tile, &faces = layout.faces;
  if (!faces.empty() && (tile.empty() || tile[0] % faces[0] || tile[1] % faces[1])) {
    throw RuleError(str("faces of [", join(faces), "] need a tile that they divide, but the tile is ",
                        tile.empty() ? "None" : str("[", join(tile), "]")));
  }
  Ints sorted = layout.permute;
  std::ranges::sort(sorted);
  if (sorted != count_up(std::ssize(sorted))) {
    throw RuleError(str("permute must name each dimension once, but is [", join(layout.permute), "]"));
  }
  for (const auto& [begin, end] : layout.collapse) {
    if ((begin < 0) == (end < 0) && begin >= end) {
      throw RuleError(str("the collapse range (", begin, ", ", end, ") is empty or runs backward"));
    }
  }
}

Ints with_rank_two(Ints shape) {
  while (shape.size() < 2) shape.insert(shape.begin(), 1);
  return shape;
}

Ints strides_with_rank_two(Ints strides) {
  while (strides.size() < 2) strides.insert(strides.begin(), 0);
  return strides;
}

Geometry::Geometry(const Layout& layout, const Ints& shape)
    : shape_(with_rank_two(shape)), order_(layout.permute), grid_(layout.grid) {
  verify(layout);
  const auto both = [&] { return str("shape [", join(shape), "] in ", layout.text()); };
  if (!are_positive(shape)) throw RuleError(str("sizes must be positive, but there is ", both()));
  if (rough_product(shape) > kMaxElements) throw RuleError(str("the size of ", both(), " overflows"));
  if (order_.empty() || (order_.size() == 1 && shape.size() == 1)) order_ = count_up(std::ssize(shape_));
  if (order_.size() != shape_.size()) {
    throw RuleError(str("permute [", join(order_), "] has rank ", order_.size(), ", but shape [", join(shape),
                        "] has rank ", shape.size()));
  }

  auto dim = order_.begin();
  for (const int64_t size : group_sizes(layout, shape, std::ssize(shape_))) {
    IndexMap::Axis& axis = map_.axes.emplace_back(IndexMap::Axis{{dim, dim + size}});
    for (const int64_t member : axis.dims) axis.extents.push_back(shape_[member]);
    collapsed_.counts.push_back(axis.extent());
    dim += size;
  }
  for (const auto& [name, sizes] : {std::pair{"grid", &layout.grid}, {"tile", &layout.tile}}) {
    if (sizes == &layout.grid ? sizes->size() == map_.axes.size() : sizes->size() <= map_.axes.size()) continue;
    throw RuleError(str("the ", name, " [", join(*sizes), "] has rank ", sizes->size(), ", but shape [", join(shape),
                        "] collapses to [", join(collapsed_.counts), "], which has rank ", map_.axes.size()));
  }

  tile_.counts = face_.counts = Ints(rank(), 1);
  const Ints& faces = layout.faces.empty() ? layout.tile : layout.faces;
  std::copy_backward(layout.tile.begin(), layout.tile.end(), tile_.counts.end());
  std::copy_backward(faces.begin(), faces.end(), face_.counts.end());
  for (int64_t axis = 0; axis < rank(); ++axis) shard_.counts.push_back(ceil_div(collapsed_[axis], grid_[axis]));
  if (rough_product(grid_) * rough_product(in_scalars(shard_tiles()).counts) > kMaxElements) {
    throw RuleError(str("the size of ", both(), " overflows"));
  }
  add_levels();
}

// A digit that is always 0 is left out, and so is one that only continues the next, so that runs are long and
// generated code divides only where it must.
void Geometry::add_levels() {
  Ints faces_in_tile;
  for (int64_t axis = 0; axis < rank(); ++axis) faces_in_tile.push_back(tile_[axis] / face_[axis]);
  const Ints shards = dense_strides(grid_), tiles = dense_strides(shard_tiles().counts),
             faces = dense_strides(faces_in_tile), elements = dense_strides(face_.counts);
  for (int64_t axis = 0; axis < rank(); ++axis) {
    std::vector<IndexMap::Level>& levels = map_.axes[axis].levels;
    int64_t reach = collapsed_[axis];
    for (const IndexMap::Level level : {IndexMap::Level{shard_[axis], shards[axis] * shard_elements()},
                                        {tile_[axis], tiles[axis] * tile_.total()},
                                        {face_[axis], faces[axis] * face_.total()},
                                        {1, elements[axis]}}) {
      if (level.size >= reach) continue;
      while (!levels.empty() && levels.back().size % level.size == 0 &&
             levels.back().stride == levels.back().size / level.size * level.stride) {
        levels.pop_back();
      }
      levels.push_back(level);
      reach = level.size;
    }
    if (levels.empty()) levels.push_back({1, 1});
  }
}

Tiles Geometry::in_tiles(const Scalars& scalars) const {
  Tiles tiles;
  for (int64_t axis = 0; axis < rank(); ++axis) tiles.counts.push_back(ceil_div(scalars[axis], tile_[axis]));
  return tiles;
}

Scalars Geometry::in_scalars(const Tiles& tiles) const {
  Scalars scalars;
  for (int64_t axis = 0; axis < rank(); ++axis) scalars.counts.push_back(tiles[axis] * tile_[axis]);
  return scalars;
}

int64_t Geometry::filled(int64_t axis, int64_t position) const {
  return std::clamp<int64_t>(collapsed_[axis] - position * shard_[axis], 0, shard_[axis]);
}

int64_t local_bytes(const Type& type) {
  if (!type.layout || type.layout->memory != MemorySpace::Local) return 0;
  return Geometry(type).shard_elements() * size_of(type.dtype);
}

}  // namespace tx::layout
