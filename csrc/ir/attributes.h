// What each op holds besides its operands. The op table names the type for each.
#pragma once

#include <optional>
#include <tuple>
#include <variant>

#include "ir/op_table.h"
#include "ir/type.h"

namespace tx {

struct Streaming;

// `fields` gives all that tells two nodes apart, for keys.
namespace attr {

struct None {
  auto fields() const { return std::tie(); }
};

struct Data {
  Type type;
  Sizes strides;             // of a tensor's memory; empty means row-major
  Bits bits = 0;             // of a scalar whose value is known
  std::optional<Size> size;  // if it stands for that formula
  auto fields() const { return std::tie(type, strides, bits, size); }
};

struct Parameter {
  Type type;
  Sizes strides;
  int64_t id = 0;
  auto fields() const { return std::tie(type, strides, id); }
};

// Of a value that nothing is known of but its type.
struct Declared {
  Shape shape;
  DType dtype = DType::Bool;
  auto fields() const { return std::tie(shape, dtype); }
};

struct Constant {
  DType dtype = DType::Bool;
  Bits bits = 0;
  bool was_leaf = false;  // whose device-data flag is clear
  auto fields() const { return std::tie(dtype, bits, was_leaf); }
};

struct Iota {
  Shape shape;
  int64_t dim = 0;  // along which it counts, in int64
  auto fields() const { return std::tie(shape, dim); }
};

struct Formula {
  Size size;
  auto fields() const { return std::tie(size); }
};

struct Convert {
  DType dtype = DType::Bool;
  auto fields() const { return std::tie(dtype); }
};

struct Broadcast {
  Shape shape;
  Ints dims;  // operand dimension k becomes result dimension dims[k], with the same extent
  auto fields() const { return std::tie(shape, dims); }
};

struct Reshape {
  Shape shape;
  auto fields() const { return std::tie(shape); }
};

struct Transpose {
  Ints dims;  // result dimension k is operand dimension dims[k]
  auto fields() const { return std::tie(dims); }
};

struct Reverse {
  Ints dims;
  auto fields() const { return std::tie(dims); }
};

struct Slice {
  Shape shape;
  Sizes starts;
  Sizes steps;
  auto fields() const { return std::tie(shape, starts, steps); }
};

struct DynamicSlice {
  Shape shape;
  Ints in_bounds;  // the dimensions along which the start is known to need no clamping
  auto fields() const { return std::tie(shape, in_bounds); }
};

struct Window {
  Shape shape;
  Ints dims;    // those that have a start and a length
  Sizes steps;  // one for each of those
  auto fields() const { return std::tie(shape, dims, steps); }
};

struct Pad {
  Shape shape;
  Sizes starts;  // of the operand in the result
  auto fields() const { return std::tie(shape, starts); }
};

struct Gather {
  Ints dims;  // those that have an index tensor
  Ints in_bounds;
  auto fields() const { return std::tie(dims, in_bounds); }
};

struct Reduce {
  Ints dims;
  Op combiner = Op::Add;
  bool may_drop_nan = false;  // for a maximum that only shifts its terms, whose NaN then spreads by itself
  auto fields() const { return std::tie(dims, combiner, may_drop_nan); }
};

struct Cumulative {
  int64_t dim = 0;
  Op combiner = Op::Add;
  auto fields() const { return std::tie(dim, combiner); }
};

struct Concat {
  int64_t dim = 0;
  auto fields() const { return std::tie(dim); }
};

struct Order {
  Shape shape;  // its last extent is how many positions of each row are wanted
  bool is_descending = false;
  auto fields() const { return std::tie(shape, is_descending); }
};

// In Shardy's syntax.
struct Shard {
  std::string mesh;
  std::string dimensions;
  auto fields() const { return std::tie(mesh, dimensions); }
};

struct Relayout {
  Type type;  // of the result. For `raw` and `from_raw`, its layout is that of the memory
  auto fields() const { return std::tie(type); }
};

struct Stream {
  Type type;
  std::shared_ptr<const Streaming> streaming;
  Op combiner = Op::Copy;  // another if it reduces
  auto fields() const { return std::tie(type, streaming, combiner); }
};

// The results at `kept` are converted to `dtype` and laid end to end.
struct Aten {
  Shape shape;
  DType dtype = DType::Bool;
  std::string name;
  std::vector<std::string> arguments;  // see aten_arguments.h
  int64_t result_count = 1;
  Ints kept;
  auto fields() const { return std::tie(shape, dtype, name, arguments, result_count, kept); }
};

struct Update {
  Ints dims;    // those that have a length
  Sizes steps;  // one for each dimension
  Ints in_bounds;
  auto fields() const { return std::tie(dims, steps, in_bounds); }
};

struct Scatter {
  Ints dims;
  Op combiner = Op::Copy;  // which replaces
  Ints in_bounds;
  auto fields() const { return std::tie(dims, combiner, in_bounds); }
};

struct Loop {
  // Its last two carries are a mask and whether that has a lane, which is its test. A step changes nothing outside
  // the mask, so another batch around it needs no mask of its own.
  bool is_masked = false;
  auto fields() const { return std::tie(is_masked); }
};

struct Composite {
  std::string name;
  int64_t version = 0;
  std::string dictionary;  // the user's attributes, in MLIR's syntax
  std::string symbol;      // of its decomposition: the same just for the same signature
  bool has_side_effect = false;
  std::string backend;  // that regions[1] is for
  auto fields() const { return std::tie(name, version, dictionary, symbol, has_side_effect, backend); }
};

struct Effect {
  int64_t handler = 0;  // its number in a closed program
  std::string name;
  auto fields() const { return std::tie(handler, name); }
};

}  // namespace attr

using Attributes =
    std::variant<attr::None, attr::Data, attr::Parameter, attr::Declared, attr::Constant, attr::Iota, attr::Formula,
                 attr::Convert, attr::Broadcast, attr::Reshape, attr::Transpose, attr::Reverse, attr::Slice,
                 attr::DynamicSlice, attr::Window, attr::Pad, attr::Gather, attr::Reduce, attr::Cumulative,
                 attr::Concat, attr::Order, attr::Shard, attr::Relayout, attr::Stream, attr::Aten, attr::Update,
                 attr::Scatter, attr::Loop, attr::Composite, attr::Effect>;

template <Op op>
struct AttributeType;
#define TX_ATTRIBUTE_TYPE(op, name, kind, rule, domain, attributes) \
  template <>                                                       \
  struct AttributeType<Op::op> {                                    \
    using type = attr::attributes;                                  \
  };
TX_OP_TABLE(TX_ATTRIBUTE_TYPE)
#undef TX_ATTRIBUTE_TYPE

template <Op op>
using AttributesOf = typename AttributeType<op>::type;

// Those of the op's type, with every field at its default.
const Attributes& default_attributes(Op op);

// The shape of the result, or null where that follows from the operands.
Shape* declared_shape(Attributes& attributes);

// Every size that may be a formula, the declared shape first. The rest follow from the operands.
std::vector<Size*> sizes_in(Attributes& attributes);

// Of an op that has starts or indices.
Ints& in_bounds_of(Attributes& attributes);

}  // namespace tx
