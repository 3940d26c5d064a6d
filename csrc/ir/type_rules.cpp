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

  template <class Own>
  const Own& as() const {
    return std::get<Own>(attributes);
  }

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

  void distinct_dims(const Ints& dims, int64_t rank) const {
    for (const int64_t dim : dims) {
      require(dim >= 0 && dim < rank && std::ranges::count(dims, dim) == 1, "distinct dimensions within the rank");
    }
  }

  void arithmetic_combiner(Op combiner) const {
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

  Shape other_dims(const Ints& dims) const {
    Shape shape;
    for (int64_t dim = 0; dim < at(0).rank(); ++dim) {
      if (!contains(dims, dim)) shape.push_back(at(0).shape[dim]);
    }
    return shape;
  }

  Type indexed_part(const Ints& dims, size_t first_index) const {
    distinct_dims(dims, at(0).rank());
    arity(first_index + dims.size());
    Shape shape = at(first_index).shape;
    for (size_t k = 0; k < dims.size(); ++k) {
      require(at(first_index + k) == Type{DType::Int64, shape}, "int64 indices of one shape");
      require(at(0).shape[dims[k]] != 0, "something to index");
    }
    for (const Size& extent : other_dims(dims)) shape.push_back(extent);
    return {at(0).dtype, shape};
  }

  Type same_types(size_t count) const {
    arity(count);
    for (const Value& operand : operands) require(operand.type() == at(0), "operands of one type");
    return at(0);
  }

  Type declared() const {
    return std::visit(
        [&](const auto& own) -> Type {
          if constexpr (requires { own.type; }) return own.type;
          if constexpr (requires { own.dtype, own.shape; }) return {own.dtype, own.shape};
          if constexpr (requires { own.dtype; }) return {own.dtype};
          throw_wrong_attributes(op);
        },
        attributes);
  }

  Type unary() const { return same_types(1); }
  Type binary() const { return same_types(2); }
  Type ternary() const { return same_types(3); }
  Type compare() const { return {DType::Bool, binary().shape}; }

  Type size() const {
    arity(0);
    return {DType::Int64, {}};
  }

  Type iota() const {
    const auto& own = as<attr::Iota>();
    distinct_dims({own.dim}, std::ssize(own.shape));
    return {DType::Int64, own.shape};
  }

  Type convert() const {
    const auto& own = as<attr::Convert>();
    const auto [earlier, later] = std::minmax({at(0).dtype, own.dtype});
    const bool is_half = later == DType::Float16 || later == DType::BFloat16;
    require(!is_opaque(later) || (is_half && earlier == DType::Float32), "supported dtypes");
    return {own.dtype, unary().shape};
  }

  Type bitcast() const {
    const auto& own = as<attr::Convert>();
    require(size_of(own.dtype) == size_of(at(0).dtype) && own.dtype != DType::Bool && at(0).dtype != DType::Bool,
            "numbers of one size");
    return {own.dtype, unary().shape};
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
    const auto& own = as<attr::Broadcast>();
    distinct_dims(own.dims, std::ssize(own.shape));
    require(std::ssize(own.dims) == unary().rank() && std::ranges::is_sorted(own.dims),
            "a rising place for each dimension");
    for (int64_t dim = 0; dim < at(0).rank(); ++dim) {
      require(at(0).shape[dim] == own.shape[own.dims[dim]], "matching extents");
    }
    return {at(0).dtype, own.shape};
  }

  Type reshape() const {
    const auto& own = as<attr::Reshape>();
    require(unary().elements() == product(own.shape), "the same number of elements");
    return {at(0).dtype, own.shape};
  }

  Type transpose() const {
    const auto& own = as<attr::Transpose>();
    distinct_dims(own.dims, unary().rank());
    require(std::ssize(own.dims) == at(0).rank(), "a permutation");
    Type result{at(0).dtype, {}};
    for (const int64_t dim : own.dims) result.shape.push_back(at(0).shape[dim]);
    return result;
  }

  Type reverse() const {
    const auto& own = as<attr::Reverse>();
    distinct_dims(own.dims, unary().rank());
    return at(0);
  }

  Type slice() const {
    const auto& own = as<attr::Slice>();
    box_fits(unary().shape, own.shape, own.starts, own.steps);
    return {at(0).dtype, own.shape};
  }

  Type dynamic_slice() const {
    const auto& own = as<attr::DynamicSlice>();
    scalars_from(1, at(0).rank());
    box_fits(at(0).shape, own.shape, Ints(at(0).rank(), 0), Ints(at(0).rank(), 1));
    return {at(0).dtype, own.shape};
  }

  Type window() const {
    const auto& own = as<attr::Window>();
    const Ints& dims = own.dims;
    distinct_dims(own.dims, at(0).rank());
    scalars_from(2, 2 * dims.size());
    require(at(1) == Type{at(0).dtype, {}} && own.steps.size() == dims.size(), "a scalar fill, and steps");
    Ints steps(at(0).rank(), 1);
    for (size_t k = 0; k < dims.size(); ++k) steps[dims[k]] = own.steps[k];
    box_fits(at(0).shape, own.shape, Ints(at(0).rank(), 0), steps);
    for (int64_t dim = 0; dim < at(0).rank(); ++dim) {
      require(contains(dims, dim) || own.shape[dim] == at(0).shape[dim], "the other dimensions whole");
    }
    return {at(0).dtype, own.shape};
  }

  Type pad() const {
    const auto& own = as<attr::Pad>();
    arity(2);
    require(at(1) == Type{at(0).dtype, {}}, "a scalar fill of the same dtype");
    box_fits(own.shape, at(0).shape, own.starts, Ints(at(0).rank(), 1));
    return {at(0).dtype, own.shape};
  }

  Type gather() const { return indexed_part(as<attr::Gather>().dims, 1); }

  Type reduce() const {
    const auto& own = as<attr::Reduce>();
    distinct_dims(own.dims, unary().rank());
    arithmetic_combiner(own.combiner);
    return {at(0).dtype, other_dims(own.dims)};
  }

  Type cumulative() const {
    const auto& own = as<attr::Cumulative>();
    distinct_dims({own.dim}, unary().rank());
    arithmetic_combiner(own.combiner);
    return at(0);
  }

  Type order() const {
    const auto& own = as<attr::Order>();
    const Shape source = unary().shape;
    require(!source.empty() && own.shape.size() == source.size() &&
                std::equal(source.begin(), source.end() - 1, own.shape.begin()) &&
                may_be_count(source.back() - own.shape.back()),
            "no more positions than a row has");
    return {DType::Int64, own.shape};
  }

  Type concat() const {
    const auto& own = as<attr::Concat>();
    distinct_dims({own.dim}, at(0).rank());
    const int64_t dim = own.dim;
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
    const auto& own = as<attr::Update>();
    scalars_from(2, at(0).rank() + own.dims.size());
    require(at(0).dtype == at(1).dtype, "an update of the same dtype");
    box_fits(at(0).shape, at(1).shape, Ints(at(0).rank(), 0), own.steps);
    return at(0);
  }

  Type update_window() const {
    const auto& own = as<attr::Update>();
    require(!own.dims.empty(), "a dimension with a length");
    distinct_dims(own.dims, at(0).rank());
    return update_slice();
  }

  Type scatter() const {
    const auto& own = as<attr::Scatter>();
    require(at(1) == indexed_part(own.dims, 2), "one update for each indexed element");
    if (own.combiner != Op::Copy) arithmetic_combiner(own.combiner);
    return at(0);
  }
};

constexpr Type (Rules::* kRules[])() const = {
#define TX_RULE(op, name, kind, rule, ...) &Rules::rule,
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
  // Other ops do not pass their operand's on.
  if (op == Op::Raw || op == Op::FromRaw || kRules[static_cast<int>(op)] != &Rules::declared) type.layout = nullptr;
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
