#include "ir/type_rules.h"

#include <algorithm>
#include <limits>
#include <span>
#include <utility>

#include "support/error.h"

namespace tx {
namespace {

// Far above any memory, and low enough that sums of sizes cannot overflow.
constexpr double kMaxBytes = 0x1p56;

bool accepts(Domain domain, DType dtype) {
  switch (domain) {
    case Domain::Any: return true;
    case Domain::Native: return !is_opaque(dtype);
    case Domain::Number: return is_integer(dtype) || is_float(dtype);
    case Domain::Float: return is_float(dtype);
    case Domain::Integer: return is_integer(dtype);
    case Domain::Logical: return is_integer(dtype) || dtype == DType::Bool;
  }
  return false;
}

// The recorder has guards for what cannot be told of a formula.
bool may_be_count(const Size& size) { return size.is_symbolic() || size >= 0; }

// One method for each rule that the op table names.
struct Rules {
  Op op;
  const Values& operands;
  const Attributes& attributes;

  void require(bool holds, const char* rule) const {
    if (holds) return;
    const std::string received = join(operands, [](const Value& value) { return value.type().text(); });
    throw RuleError(str(name_of(op), " needs ", rule, ", but received (", received, ")"));
  }

  void arity(size_t count) const { require(operands.size() == count, "another number of operands"); }

  const Type& at(size_t position) const {
    require(position < operands.size(), "more operands");
    return operands[position].type();
  }

  void distinct_dims(int64_t rank) const {
    for (const int64_t dim : attributes.dims) {
      require(dim >= 0 && dim < rank && std::ranges::count(attributes.dims, dim) == 1,
              "distinct dimensions within the rank");
    }
  }

  void arithmetic_combiner() const {
    const Op combiner = attributes.combiner;
    require(combiner == Op::Add || combiner == Op::Mul || combiner == Op::Max || combiner == Op::Min,
            "add, mul, max or min as its combiner");
    require(accepts(info(combiner).domain, at(0).dtype), "a dtype that its combiner supports");
  }

  void scalars_from(size_t first, size_t count) const {
    arity(first + count);
    for (const Value& start : std::span(operands).subspan(first)) {
      require(start.type() == Type{DType::Int64, {}}, "int64 scalars as starts and lengths");
    }
  }

  void box_fits(const Shape& outer, const Shape& box, const Sizes& starts, const Sizes& steps) const {
    require(box.size() == outer.size() && starts.size() == outer.size() && steps.size() == outer.size(), "equal ranks");
    for (size_t dim = 0; dim < outer.size(); ++dim) {
      require(may_be_count(starts[dim]) && steps[dim] > 0 &&
                  (box[dim] == 0 || may_be_count(outer[dim] - 1 - starts[dim] - (box[dim] - 1) * steps[dim])),
              "a part that lies within the whole");
    }
  }

  Shape other_dims() const {
    Shape shape;
    for (int64_t dim = 0; dim < at(0).rank(); ++dim) {
      if (!contains(attributes.dims, dim)) shape.push_back(at(0).shape[dim]);
    }
    return shape;
  }

  Type indexed_part(size_t first_index) const {
    distinct_dims(at(0).rank());
    arity(first_index + attributes.dims.size());
    Shape shape = at(first_index).shape;
    for (size_t k = 0; k < attributes.dims.size(); ++k) {
      require(at(first_index + k) == Type{DType::Int64, shape}, "int64 indices of one shape");
      require(at(0).shape[attributes.dims[k]] != 0, "something to index");
    }
    for (const Size& extent : other_dims()) shape.push_back(extent);
    return {at(0).dtype, shape};
  }

  Type same_types(size_t count) const {
    arity(count);
    for (const Value& operand : operands) require(operand.type() == at(0), "operands of one type");
    return at(0);
  }

  Type declared() const { return {attributes.dtype, attributes.shape}; }
  Type unary() const { return same_types(1); }
  Type binary() const { return same_types(2); }
  Type ternary() const { return same_types(3); }
  Type compare() const { return {DType::Bool, binary().shape}; }

  Type size() const {
    arity(0);
    require(attributes.starts.size() == 1, "one size");
    return {DType::Int64, {}};
  }

  Type iota() const {
    require(attributes.dims.size() == 1 && attributes.dtype == DType::Int64, "one dimension and int64");
    distinct_dims(std::ssize(attributes.shape));
    return declared();
  }

  Type convert() const {
    const auto [earlier, later] = std::minmax({at(0).dtype, attributes.dtype});
    const bool is_half = later == DType::Float16 || later == DType::BFloat16;
    require(!is_opaque(later) || (is_half && earlier == DType::Float32), "supported dtypes");
    return {attributes.dtype, unary().shape};
  }

  Type bitcast() const {
    require(size_of(attributes.dtype) == size_of(at(0).dtype) && attributes.dtype != DType::Bool &&
                at(0).dtype != DType::Bool,
            "numbers of one size");
    return {attributes.dtype, unary().shape};
  }

  Type part() const {
    require(is_complex(unary().dtype), "complex64 or complex128");
    return {part_of(at(0).dtype), at(0).shape};
  }

  Type complex() const {
    return {binary().dtype == DType::Float32 ? DType::Complex64 : DType::Complex128, at(0).shape};
  }

  Type select() const {
    arity(3);
    require(at(0) == Type{DType::Bool, at(1).shape} && at(1) == at(2), "a bool mask and two equal types");
    return at(1);
  }

  Type broadcast() const {
    distinct_dims(std::ssize(attributes.shape));
    require(std::ssize(attributes.dims) == unary().rank() && std::ranges::is_sorted(attributes.dims),
            "a rising place for each dimension");
    for (int64_t dim = 0; dim < at(0).rank(); ++dim) {
      require(at(0).shape[dim] == attributes.shape[attributes.dims[dim]], "matching extents");
    }
    return {at(0).dtype, attributes.shape};
  }

  Type reshape() const {
    require(unary().elements() == product(attributes.shape), "the same number of elements");
    return {at(0).dtype, attributes.shape};
  }

  Type transpose() const {
    distinct_dims(unary().rank());
    require(std::ssize(attributes.dims) == at(0).rank(), "a permutation");
    Type result{at(0).dtype, {}};
    for (const int64_t dim : attributes.dims) result.shape.push_back(at(0).shape[dim]);
    return result;
  }

  Type reverse() const {
    distinct_dims(unary().rank());
    return at(0);
  }

  Type slice() const {
    box_fits(unary().shape, attributes.shape, attributes.starts, attributes.steps);
    return {at(0).dtype, attributes.shape};
  }

  Type dynamic_slice() const {
    scalars_from(1, at(0).rank());
    box_fits(at(0).shape, attributes.shape, Ints(at(0).rank(), 0), Ints(at(0).rank(), 1));
    return {at(0).dtype, attributes.shape};
  }

  Type window() const {
    const Ints& dims = attributes.dims;
    distinct_dims(at(0).rank());
    scalars_from(2, 2 * dims.size());
    require(at(1) == Type{at(0).dtype, {}} && attributes.steps.size() == dims.size(), "a scalar fill, and steps");
    Ints steps(at(0).rank(), 1);
    for (size_t k = 0; k < dims.size(); ++k) steps[dims[k]] = attributes.steps[k];
    box_fits(at(0).shape, attributes.shape, Ints(at(0).rank(), 0), steps);
    for (int64_t dim = 0; dim < at(0).rank(); ++dim) {
      require(contains(dims, dim) || attributes.shape[dim] == at(0).shape[dim], "the other dimensions whole");
    }
    return {at(0).dtype, attributes.shape};
  }

  Type pad() const {
    arity(2);
    require(at(1) == Type{at(0).dtype, {}}, "a scalar fill of the same dtype");
    box_fits(attributes.shape, at(0).shape, attributes.starts, Ints(at(0).rank(), 1));
    return {at(0).dtype, attributes.shape};
  }

  Type gather() const { return indexed_part(1); }

  Type reduce() const {
    distinct_dims(unary().rank());
    arithmetic_combiner();
    return {at(0).dtype, other_dims()};
  }

  Type cumulative() const {
    require(attributes.dims.size() == 1, "one dimension");
    distinct_dims(unary().rank());
    arithmetic_combiner();
    return at(0);
  }

  Type order() const {
    const Shape source = unary().shape;
    require(!source.empty() && attributes.shape.size() == source.size() &&
                std::equal(source.begin(), source.end() - 1, attributes.shape.begin()) &&
                may_be_count(source.back() - attributes.shape.back()),
            "no more positions than a row has");
    return {DType::Int64, attributes.shape};
  }

  Type concat() const {
    require(attributes.dims.size() == 1, "one dimension");
    distinct_dims(at(0).rank());
    const int64_t dim = attributes.dims[0];
    Type result = at(0);
    result.shape[dim] = 0;
    for (const Value& operand : operands) {
      Type aligned = operand.type();
      require(aligned.rank() == result.rank(), "operands of one rank");
      const Size extent = std::exchange(aligned.shape[dim], result.shape[dim]);
      require(aligned == result, "sizes that match except in the joined dimension");
      result.shape[dim] += extent;
    }
    return result;
  }

  Type dot() const {
    arity(2);
    const Shape &left = at(0).shape, &right = at(1).shape;
    require(at(0).dtype == at(1).dtype, "operands of one dtype");
    require(left.size() >= 2 && left.size() == right.size() &&
                std::equal(left.begin(), left.end() - 2, right.begin()) && left.back() == right.end()[-2],
            "shapes [..., m, k] and [..., k, n]");
    Type result = at(0);
    result.shape.back() = right.back();
    return result;
  }

  Type update_slice() const {
    scalars_from(2, at(0).rank() + attributes.dims.size());
    require(at(0).dtype == at(1).dtype, "an update of the same dtype");
    box_fits(at(0).shape, at(1).shape, Ints(at(0).rank(), 0), attributes.steps);
    return at(0);
  }

  Type update_window() const {
    require(!attributes.dims.empty(), "a dimension with a length");
    distinct_dims(at(0).rank());
    return update_slice();
  }

  Type scatter() const {
    require(at(1) == indexed_part(2), "one update for each indexed element");
    if (attributes.combiner != Op::Copy) arithmetic_combiner();
    return at(0);
  }
};

constexpr Type (Rules::* kRules[])() const = {
#define TX_RULE(op, name, kind, rule, domain) &Rules::rule,
    TX_OP_TABLE(TX_RULE)
#undef TX_RULE
};

}  // namespace

Type infer_type(Op op, const Values& operands, const Attributes& attributes) {
  const Rules rules{op, operands, attributes};
  if (!operands.empty() && op != Op::Convert)
    rules.require(accepts(info(op).domain, operands[0].dtype()), "another dtype");
  Type type = (rules.*kRules[static_cast<int>(op)])();
  // Once lowered, a layout says how to read memory, and is no longer a property of a value.
  type.layout = op == Op::Raw || op == Op::FromRaw ? nullptr : attributes.layout;
  double bytes = size_of(type.dtype);
  for (const Size& extent : type.shape) {
    rules.require(may_be_count(extent), "sizes that are not negative");
    if (!extent.is_symbolic()) bytes *= static_cast<double>(std::max<int64_t>(extent, 1));
  }
  rules.require(bytes <= kMaxBytes, "a result that could fit in memory");
  return type;
}

Bits identity_of(Op combiner, DType dtype) {
  if (combiner == Op::Add || combiner == Op::Mul) return bits_of(combiner == Op::Mul, dtype);
  const bool highest = combiner == Op::Min;
  if (dtype == DType::Bool) return highest;
  if (is_float(dtype)) return bits_of((highest ? 1 : -1) * std::numeric_limits<double>::infinity(), dtype);
  if (dtype == DType::UInt8) return highest ? 255 : 0;
  const Bits largest = std::numeric_limits<int64_t>::max() >> (64 - 8 * size_of(dtype));
  return highest ? largest : -largest - 1;
}

}  // namespace tx
