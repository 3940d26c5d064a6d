#include "stablehlo/primitives.h"

#include <map>
#include <span>

#include "ir/type_rules.h"
#include "stablehlo/aten_ops.h"
#include "stablehlo/syntax.h"
#include "support/error.h"

namespace tx::stablehlo {
namespace {

// Where StableHLO's name is not ours.
std::string spelling_of(Op op, DType dtype) {
  static const std::map<Op, const char*> kNames = {
      {Op::Neg, "negate"},         {Op::Round, "round_nearest_even"},
      {Op::Exp, "exponential"},    {Op::Expm1, "exponential_minus_one"},
      {Op::Log1p, "log_plus_one"}, {Op::Sin, "sine"},
      {Op::Cos, "cosine"},         {Op::Bitcast, "bitcast_convert"},
      {Op::Sub, "subtract"},       {Op::Mul, "multiply"},
      {Op::Div, "divide"},         {Op::Rem, "remainder"},
      {Op::Pow, "power"},          {Op::Max, "maximum"},
      {Op::Min, "minimum"},        {Op::UpdateSlice, "dynamic_update_slice"},
  };
  if (op == Op::ShiftRight) return is_signed(dtype) ? "shift_right_arithmetic" : "shift_right_logical";
  return kNames.contains(op) ? kNames.at(op) : std::string(name_of(op));
}

OpWriter::RegionWriter combining(OpWriter& out, Op combiner, DType dtype) {
  return [=, &out] {
    const Type scalar{dtype, {}};
    const Names pair = out.start_block({scalar, scalar});
    out.terminate("stablehlo.return",
                  {combiner == Op::Copy ? pair[1] : out.write_one(spelling_of(combiner, dtype), pair, scalar)});
  };
}

Name write_slice(OpWriter& out, const Name& operand, const attr::Slice& attributes) {
  Sizes starts, limits;
  for (size_t dim = 0; dim < attributes.shape.size(); ++dim) {
    const Size& count = attributes.shape[dim];
    starts.push_back(count == 0 ? count : attributes.starts[dim]);
    limits.push_back(count == 0 ? count : starts[dim] + (count - 1) * attributes.steps[dim] + 1);
  }
  const Type type{operand.type.dtype, attributes.shape};
  if (starts.is_symbolic() || limits.is_symbolic())
    return out.write_one("real_dynamic_slice",
                         {operand, out.vector_of(starts), out.vector_of(limits), out.vector_of(attributes.steps)},
                         type);
  return out.write_one("slice", {operand}, type,
                       str("start_indices = ", int_array(starts), ", limit_indices = ", int_array(limits),
                           ", strides = ", int_array(attributes.steps)));
}

// Shape refinement makes a dynamic_slice of this form. Other consumers do not clamp its starts.
Name write_dynamic_slice(OpWriter& out, const Type& type, const Names& operands) {
  if (!type.shape.is_symbolic())
    return out.write_one("dynamic_slice", operands, type, "slice_sizes = " + int_array(type.shape));
  Sizes room;
  for (int64_t dim = 0; dim < type.rank(); ++dim) room.push_back(operands[0].type.shape[dim] - type.shape[dim]);
  const Name given = out.vector_of(Names(operands.begin() + 1, operands.end()));
  const Name starts =
      out.write_one("clamp", {out.vector_of(Sizes(type.rank(), 0)), given, out.vector_of(room)}, given.type);
  const Name limits = out.write_one("add", {starts, out.vector_of(type.shape)}, given.type);
  return out.write_one("real_dynamic_slice", {operands[0], starts, limits, out.vector_of(Sizes(type.rank(), 1))}, type);
}

Name write_pad(OpWriter& out, const Node& node, Names operands) {
  const auto& attributes = node.as<attr::Pad>();
  const Sizes none(attributes.shape.size(), 0);
  Sizes after;
  for (size_t dim = 0; dim < none.size(); ++dim)
    after.push_back(attributes.shape[dim] - attributes.starts[dim] - operands[0].type.shape[dim]);
  if (!attributes.starts.is_symbolic() && !after.is_symbolic()) {
    return out.write_one("pad", operands, node.type(),
                         str("edge_padding_low = ", int_array(attributes.starts),
                             ", edge_padding_high = ", int_array(after), ", interior_padding = ", int_array(none)));
  }
  operands.insert(operands.end(), {out.vector_of(attributes.starts), out.vector_of(after), out.vector_of(none)});
  return out.write_one("dynamic_pad", operands, node.type());
}

std::string dot_attributes(int64_t rank) {
  const std::string batch = bracketed(count_up(rank - 2));
  return str("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = ", batch,
             ", rhs_batching_dimensions = ", batch, ", lhs_contracting_dimensions = [", rank - 1,
             "], rhs_contracting_dimensions = [", rank - 2, "]>, ");
}

// Each window reaches back to the start of its row.
std::string window_attributes(const Shape& shape, int64_t along) {
  Ints window(shape.size(), 1);
  window[along] = shape[along];
  const std::string padding = join(window, [](int64_t extent) { return bracketed({extent - 1, 0}); });
  return str("window_dimensions = ", int_array(window), ", padding = dense<[", padding, "]> : tensor<", shape.size(),
             "x2xi64>");
}

// StableHLO has no window of a dynamic size. So each element takes in the one 1, 2, 4... places before it.
Name write_running_results(OpWriter& out, const Node& node, const Names& operands) {
  const Type &type = node.type(), word{DType::Int64, {}};
  const int64_t along = node.as<attr::Cumulative>().dim;
  const auto is_short = [&] {
    const Name distance = out.start_block({word, type})[0];
    out.terminate("stablehlo.return", {out.compare("LT", {distance, out.size(type.shape[along])})});
  };
  const auto combine = [&] {
    const Names carries = out.start_block({word, type});
    Type doubled = type;
    doubled.shape[along] *= 2;
    Names read = {out.write_one("concatenate", {out.broadcast(operands[1], type, {}), carries[1]}, doubled,
                                str("dimension = ", along, " : i64"))};
    read.resize(1 + type.rank(), out.size(0));
    read[1 + along] = out.write_one("subtract", {out.size(type.shape[along]), carries[0]}, word);
    const Name joined = out.write_one(spelling_of(node.as<attr::Cumulative>().combiner, type.dtype),
                                      {write_dynamic_slice(out, type, read), carries[1]}, type);
    // XLA's analysis of trip counts crashes on a counter that is added to itself.
    out.terminate("stablehlo.return", {out.write_one("multiply", {carries[0], out.size(2)}, word), joined});
  };
  return out.write("stablehlo.while", {out.size(1), operands[0]}, {word, type}, "", {is_short, combine})[1];
}

Name write_cumulative(OpWriter& out, const Node& node, const Name& terms) {
  const auto& [dim, combiner] = node.as<attr::Cumulative>();
  const Type& type = node.type();
  const Names operands = {terms, out.constant(identity_of(combiner, type.dtype), type.dtype)};
  if (type.shape[dim].is_symbolic()) return write_running_results(out, node, operands);
  return out.write_one("reduce_window", operands, type, window_attributes(type.shape, dim),
                       {combining(out, combiner, type.dtype)});
}

Name write_reduce(OpWriter& out, const Node& node, const Name& terms) {
  const auto& own = node.as<attr::Reduce>();
  const DType dtype = node.type().dtype;
  return out.write_one("reduce", {terms, out.constant(identity_of(own.combiner, dtype), dtype)}, node.type(),
                       "dimensions = " + int_array(own.dims), {combining(out, own.combiner, dtype)});
}

// The index tensors, joined along a new last dimension.
Name index_vectors(OpWriter& out, std::span<const Name> indices) {
  Type type = indices[0].type;
  type.shape.push_back(1);
  Names columns;
  for (const Name& index : indices) columns.push_back(out.reshape(index, type));
  if (columns.size() == 1) return columns[0];
  type.shape.back() = std::ssize(columns);
  return out.write_one("concatenate", columns, type, str("dimension = ", type.rank() - 1, " : i64"));
}

Ints window_dims(int64_t index_rank, int64_t part_rank) {
  Ints dims = count_up(part_rank);
  dims.erase(dims.begin(), dims.begin() + index_rank);
  return dims;
}

Name write_gather(OpWriter& out, const Node& node, const Names& operands) {
  const Ints& dims = node.as<attr::Gather>().dims;
  const int64_t index_rank = operands[1].type.rank();
  Shape sizes = operands[0].type.shape;
  for (const int64_t dim : dims) sizes[dim] = 1;
  Names inputs = {operands[0], index_vectors(out, std::span(operands).subspan(1))};
  if (sizes.is_symbolic()) inputs.push_back(out.vector_of(sizes));
  return out.write_one(
      sizes.is_symbolic() ? "dynamic_gather" : "gather", inputs, node.type(),
      str("dimension_numbers = #stablehlo.gather<offset_dims = ",
          bracketed(window_dims(index_rank, node.type().rank())), ", collapsed_slice_dims = ", bracketed(dims),
          ", start_index_map = ", bracketed(dims), ", index_vector_dim = ", index_rank, ">",
          sizes.is_symbolic() ? "" : ", slice_sizes = " + int_array(sizes)));
}

Name write_scatter(OpWriter& out, const Node& node, const Names& operands) {
  const std::string dims = bracketed(node.as<attr::Scatter>().dims);
  const int64_t index_rank = operands[2].type.rank();
  return out.write_one(
      "scatter", {operands[0], index_vectors(out, std::span(operands).subspan(2)), operands[1]}, node.type(),
      str("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = ",
          bracketed(window_dims(index_rank, operands[1].type.rank())), ", inserted_window_dims = ", dims,
          ", scatter_dims_to_operand_dims = ", dims, ", index_vector_dim = ", index_rank, ">"),
      {combining(out, node.as<attr::Scatter>().combiner, node.type().dtype)});
}

Name write_order(OpWriter& out, const Node& node, const Name& keys) {
  const Type all{DType::Int64, keys.type.shape}, key{keys.type.dtype, {}}, position{DType::Int64, {}},
      flag{DType::Bool, {}};
  const std::string last = str(all.rank() - 1, " : i64");
  const OpWriter::RegionWriter precedes = [&] {
    Names pair = out.start_block({key, key, position, position});
    if (node.as<attr::Order>().is_descending) std::swap(pair[0], pair[1]);
    Name less = out.compare("LT", {pair[0], pair[1]});
    if (is_float(key.dtype)) {
      const Names nan_is_second = {out.compare("EQ", {pair[0], pair[0]}), out.compare("NE", {pair[1], pair[1]})};
      less = out.write_one("or", {less, out.write_one("and", nan_is_second, flag)}, flag);
    }
    out.terminate("stablehlo.return", {less});
  };
  const Name positions = out.iota(all, all.rank() - 1);
  const Name sorted = out.write("stablehlo.sort", {keys, positions}, {keys.type, all},
                                "is_stable = true, dimension = " + last, {precedes})[1];
  if (all == node.type()) return sorted;
  const attr::Slice first{.shape = node.type().shape, .starts = Ints(all.rank(), 0), .steps = Ints(all.rank(), 1)};
  return write_slice(out, sorted, first);
}

}  // namespace

Name write_primitive(OpWriter& out, const Node& node, Names operands) {
  const Type& type = node.type();
  const auto plain = [&](const std::string& op, const std::string& text) {
    return out.write_one(op, operands, type, text);
  };
  switch (node.op) {
    case Op::Constant: return out.constant(node.as<attr::Constant>().bits, type.dtype);
    case Op::Iota: return out.iota(type, node.as<attr::Iota>().dim);
    case Op::Size: return out.size(node.as<attr::Formula>().size);
    case Op::Reshape: return out.reshape(operands[0], type);
    case Op::Eq: return out.compare("EQ", operands);
    case Op::Ne: return out.compare("NE", operands);
    case Op::Lt: return out.compare("LT", operands);
    case Op::Le: return out.compare("LE", operands);
    case Op::Broadcast: return out.broadcast(operands[0], type, node.as<attr::Broadcast>().dims);
    case Op::Transpose: return plain("transpose", "permutation = " + int_array(node.as<attr::Transpose>().dims));
    case Op::Reverse: return plain("reverse", "dimensions = " + int_array(node.as<attr::Reverse>().dims));
    case Op::DynamicSlice: return write_dynamic_slice(out, type, operands);
    case Op::Concat: return plain("concatenate", str("dimension = ", node.as<attr::Concat>().dim, " : i64"));
    case Op::Slice: return write_slice(out, operands[0], node.as<attr::Slice>());
    case Op::Pad: return write_pad(out, node, operands);
    case Op::Dot:
      return plain("dot_general", dot_attributes(type.rank()) + out.precision_config(operands[0].type.dtype));
    case Op::Aten: return write_aten_op(out, node, operands);
    case Op::Order: return write_order(out, node, operands[0]);
    case Op::Shard:
      return out.write("sdy.sharding_constraint", operands, {type},
                       "sharding = #sdy.sharding<@mesh, " + node.as<attr::Shard>().dimensions + ">")[0];
    case Op::Gather: return write_gather(out, node, operands);
    case Op::Scatter: return write_scatter(out, node, operands);
    case Op::Reduce: return write_reduce(out, node, operands[0]);
    case Op::Cumulative: return write_cumulative(out, node, operands[0]);
    default: return plain(spelling_of(node.op, type.dtype), "");
  }
}

}  // namespace tx::stablehlo
