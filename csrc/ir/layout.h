// Where and how a tensor is stored. This is only the description; csrc/layout works out what follows from it.
#pragma once

#include "ir/type.h"

namespace tx {

enum class MemorySpace : uint8_t { System, Dram, Local };
enum class Padding : uint8_t { Undefined, Zero, One, Infinity, NegativeInfinity };

inline constexpr std::string_view kMemoryNames[] = {"system", "dram", "l1"};
inline constexpr std::string_view kPaddingNames[] = {"undef", "zero", "one", "inf", "neginf"};

// The dimensions are permuted, then collapsed, then divided over the grid, and each shard is divided into tiles.
// As it stands it describes a plain tensor.
struct Layout {
  Ints grid = {1, 1};
  Ints tile;  // rows and columns, or empty
  MemorySpace memory = MemorySpace::Dram;
  std::vector<std::pair<int64_t, int64_t>> collapse = {{0, -1}};  // half-open; a negative end counts from the back
  Padding pad = Padding::Zero;
  Ints faces;    // the rows and columns of a face, or empty
  Ints permute;  // empty keeps the order

  std::string text() const;  // leaves out what is as in a plain tensor
  bool operator==(const Layout&) const = default;
};

inline Layout layout_of(const Type& type) { return type.layout ? *type.layout : Layout(); }
inline LayoutPtr shared(Layout layout) { return std::make_shared<const Layout>(std::move(layout)); }

// How a stream moves its source.
struct Streaming {
  Type pieces;  // the source's dtype and shape, in the layout whose shards are cut into pieces, one shard for each core
  Type storage;  // each core holds one shard of it
  int64_t multicast_axis = -1;
  int64_t reduced_axis = -1;

  std::string text() const;
};

}  // namespace tx
