#include "layout/erase_layouts.h"

#include "ir/rewriter.h"
#include "ir/type_rules.h"
#include "layout/geometry.h"
#include "layout/padding.h"
#include "support/error.h"

namespace tx::layout {
namespace {

class Eraser : public Rewriter {
  Value rewrite(const Node& node, Values operands) override {
    switch (node.op) {
      case Op::ToLayout: return converted(operands[0], node.type().dtype);
      case Op::ViewLayout: return operands[0];
      case Op::StreamLayout:
        return node.as<attr::Stream>().combiner == Op::Copy ? operands[0] : combined(node, operands[0]);
      case Op::Raw: return raw(operands[0], *node.as<attr::Relayout>().type.layout);
      default: return Rewriter::rewrite(node, std::move(operands));
    }
  }

  Value converted(const Value& value, DType dtype) {
    return value.dtype() == dtype ? value : builder_.emit<Op::Convert>({value}, {.dtype = dtype});
  }

  Value reshaped(const Value& value, const Ints& shape) {
    return builder_.emit<Op::Reshape>({value}, {.shape = shape});
  }
  Value transposed(const Value& value, const Ints& dims) {
    return builder_.emit<Op::Transpose>({value}, {.dims = dims});
  }

  Value padded(const Value& value, const Value& fill, const Ints& shape) {
    return builder_.emit<Op::Pad>({value, fill}, {.shape = shape, .starts = Ints(shape.size(), 0)});
  }

  Value collapsed(const Value& value, const Geometry& geometry) {
    return reshaped(transposed(reshaped(value, geometry.shape()), geometry.order()), geometry.collapsed().counts);
  }

  Value padding(Padding pad, DType dtype) {
    if (dtype == DType::Bool) return builder_.constant(padding_element(pad, dtype)[0], dtype);
    const int size = size_of(dtype);
    if (size > 8) throw RuleError(str("raw of ", name_of(dtype), " has no counterpart in StableHLO"));
    const DType integer = size == 1 ? DType::Int8 : size == 2 ? DType::Int16 : size == 4 ? DType::Int32 : DType::Int64;
    const int unused = 64 - 8 * size;
    const Bits bits = static_cast<Bits>(padding_element(pad, dtype)[0] << unused) >> unused;
    return builder_.emit<Op::Bitcast>({builder_.constant(bits, integer)}, {.dtype = dtype});
  }

  // Each axis becomes four: shard, tile, face and element.
  Value raw(const Value& value, const Layout& layout) {
    const Geometry geometry(layout, value.shape());
    const Tiles tiles = geometry.shard_tiles();
    Ints over_grid, sharded, over_tiles, digits;
    Ints order(4 * geometry.rank());
    for (int64_t axis = 0; axis < geometry.rank(); ++axis) {
      const int64_t shards = geometry.grid()[axis], tile = geometry.tile()[axis], face = geometry.face()[axis];
      over_grid.push_back(shards * geometry.shard()[axis]);
      sharded.insert(sharded.end(), {shards, geometry.shard()[axis]});
      over_tiles.insert(over_tiles.end(), {shards, tiles[axis] * tile});
      digits.insert(digits.end(), {shards, tiles[axis], tile / face, face});
      for (int64_t digit = 0; digit < 4; ++digit) order[digit * geometry.rank() + axis] = 4 * axis + digit;
    }
    const Value fill = padding(layout.pad, value.dtype());
    const Value shards = reshaped(padded(collapsed(value, geometry), fill, over_grid), sharded);
    return reshaped(transposed(reshaped(padded(shards, fill, over_tiles), digits), order),
                    {geometry.stored_elements()});
  }

  Value combined(const Node& stream, const Value& operand) {
    const Value source = is_opaque(operand.dtype()) ? converted(operand, DType::Float32) : operand;
    const Geometry geometry(stream.as<attr::Stream>().streaming->pieces);
    const int64_t axis = stream.as<attr::Stream>().streaming->reduced_axis;
    const Op combiner = stream.as<attr::Stream>().combiner;
    Ints over_grid = geometry.collapsed().counts, sharded = over_grid, ordered;
    over_grid[axis] = geometry.grid()[axis] * geometry.shard()[axis];
    sharded[axis] = geometry.shard()[axis];
    sharded.insert(sharded.begin() + axis, geometry.grid()[axis]);
    const Value fill = builder_.constant(identity_of(combiner, source.dtype()), source.dtype());
    const Value shards = reshaped(padded(collapsed(source, geometry), fill, over_grid), sharded);
    const Value result = builder_.emit<Op::Reduce>({shards}, {.dims = {axis}, .combiner = combiner});
    const Ints shape = with_rank_two(stream.type().shape);
    Ints inverse(shape.size());
    for (const int64_t dim : geometry.order()) {
      inverse[dim] = std::ssize(ordered);
      ordered.push_back(shape[dim]);
    }
    return converted(reshaped(transposed(reshaped(result, ordered), inverse), stream.type().shape), operand.dtype());
  }
};

}  // namespace

Computation erase_layouts(const Computation& computation) { return Eraser().run(computation); }

}  // namespace tx::layout
