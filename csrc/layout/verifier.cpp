#include "layout/verifier.h"

#include <algorithm>

#include "layout/geometry.h"
#include "support/error.h"

namespace tx::layout {
namespace {

constexpr int64_t kMaxStoredBytes = int64_t{256} << 30;  // as for any tensor on the device

// A plain tensor is named with its layout too, since that may be what differs.
std::string full_text(const Type& type) { return Type{type.dtype, type.shape, shared(layout_of(type))}.text(); }

void verify_capacity(const char* role, const Type& type, int64_t capacity) {
  if (local_bytes(type) <= capacity) return;
  throw RuleError(str(role, ", ", type.text(), ", needs ", local_bytes(type),
                      " bytes of l1 on each core, but the capacity is ", capacity));
}

void verify_storage(const Type& source, const Streaming& streaming, int64_t capacity) {
  const Type &storage = streaming.storage, &pieces = streaming.pieces;
  const auto require = [&](bool holds, const char* what) {
    if (holds) return;
    throw RuleError(str("the storage has another ", what, ": it is ", full_text(storage), ", and the stream is ",
                        full_text(pieces)));
  };
  require(storage.dtype == source.dtype, "dtype");
  require(storage.rank() == source.rank() || (source.rank() < 2 && storage.rank() <= 2), "rank");
  const Geometry held(storage), moved(pieces);
  require(layout_of(storage).tile == layout_of(pieces).tile && held.face().total() == moved.face().total() &&
              held.face().counts.back() == moved.face().counts.back(),
          "tile");
  if (!std::ranges::equal(held.shard().counts, held.tile().counts, std::greater_equal<>())) {
    throw RuleError(str("the storage is too small for one tile: ", full_text(storage), " has shards of [",
                        join(held.shard().counts), "], and a tile is [", join(layout_of(storage).tile), "]"));
  }
  verify_capacity("the storage", storage, capacity);
  for (const int64_t axis : {streaming.multicast_axis, streaming.reduced_axis}) {
    if (axis < -1 || axis >= moved.rank()) {
      throw RuleError(str("the grid [", join(moved.grid()), "] has no axis ", axis));
    }
  }
}

}  // namespace

Effects effects_of(Op op) {
  switch (op) {
    case Op::ToLayout: return {.allocates = true};
    case Op::ViewLayout: return {.aliases_source = true};
    case Op::StreamLayout: return {.aliases_source = true, .writes_storage = true};
    default: TX_ASSERT(false, name_of(op), " is no layout op");
  }
}

void verify(const Change& change, int64_t local_capacity) {
  const auto& [op, source, result, streaming] = change;
  const Effects effects = effects_of(op);
  TX_ASSERT(effects.writes_storage == streaming.has_value(), name_of(op), " has storage just if it writes it");
  const auto require = [&](bool holds, const char* what) {
    if (holds) return;
    throw RuleError(str("it cannot change the ", what, ": the source is ", full_text(source), ", and the result is ",
                        full_text(result)));
  };
  for (const Type* side : {&source, &result}) Geometry{*side};
  if (effects.writes_storage) verify_storage(source, *streaming, local_capacity);
  const bool reduces = streaming && streaming->reduced_axis >= 0;
  require(result.shape == (reduces ? reduced_shape(streaming->pieces, streaming->reduced_axis) : Ints(source.shape)),
          "shape");
  if (effects.allocates) {
    verify_capacity("the result", result, local_capacity);
    if (Geometry(result).stored_elements() >= kMaxStoredBytes / size_of(result.dtype)) {
      throw RuleError(str("the size overflows: ", full_text(source), " takes 256 GiB or more as ", result.text()));
    }
  }
  if (!effects.aliases_source) return;
  require(result.dtype == source.dtype, "dtype");
  require(layout_of(result).memory == layout_of(source).memory, "memory");
}

Ints reduced_shape(const Type& pieces, int64_t axis) {
  const Geometry geometry(pieces);
  const IndexMap::Axis& joined = geometry.map().axes.at(axis);
  Ints shape = geometry.shape();
  // The inner dimensions stay whole as long as a shard holds a whole number of them.
  int64_t left = geometry.shard()[axis];
  for (size_t k = joined.dims.size(); k-- > 0;) {
    const int64_t extent = joined.extents[k];
    shape[joined.dims[k]] = k > 0 && left % extent == 0 ? extent : left;
    left /= shape[joined.dims[k]];
  }
  return {shape.end() - pieces.rank(), shape.end()};
}

}  // namespace tx::layout
