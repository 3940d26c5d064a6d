#include "lower/stored_address.h"

#include <bit>
#include <numeric>

#include "layout/geometry.h"

namespace tx::loop {
namespace {

// `index` is not negative in any lane that counts.
Index divide(FunctionBuilder& builder, const Index& index, int64_t divisor, Lanes lanes) {
  Index whole{(index.constant - (index.constant < 0 ? divisor - 1 : 0)) / divisor};
  for (const auto& [reg, factor] : index.terms) {
    if (factor % divisor == 0) whole.terms[reg] = factor / divisor;
  }
  Index rest = index + whole * -divisor;
  const std::optional<SizeRange> range = builder.range_of(rest, lanes.active);
  if (!range || range->lowest < 0) {
    rest = index;
    whole = {};
  } else if (range->highest < divisor) {
    return whole;
  }

  int64_t alignment = std::gcd(divisor, int64_t{rest.constant});
  for (const auto& [reg, factor] : rest.terms) alignment = std::gcd(alignment, int64_t{factor});
  if (rest.per_lane > 0 && rest.per_lane * (lanes.active - 1) < alignment) rest.per_lane = 0;
  const Reg dividend = builder.value_of(rest, lanes.count);
  const auto size = static_cast<uint64_t>(divisor);
  return whole + Index::of(std::has_single_bit(size)
                               ? builder.apply(Op::ShiftRight, dividend, builder.constant(std::countr_zero(size)))
                               : builder.apply(Op::Div, dividend, builder.constant(divisor)));
}

}  // namespace

Index stored_address(KernelContext& context, const Node& from_raw, Indices indices, Lanes lanes) {
  const layout::Geometry geometry(*from_raw.as<attr::Relayout>().type.layout, from_raw.type().shape);
  indices.insert(indices.begin(), geometry.shape().size() - indices.size(), Index{});
  Index address;
  for (const layout::IndexMap::Axis& axis : geometry.map().axes) {
    Index coordinate;
    for (size_t k = 0; k < axis.dims.size(); ++k) coordinate = coordinate * axis.extents[k] + indices[axis.dims[k]];
    // A trial run sees the walk inside one face. As the coordinate itself is seen too, no loop is merged across it.
    if (axis.levels.size() > 1) context.record_access({coordinate, Purpose::Counted});
    for (size_t k = 0; k + 1 < axis.levels.size() && !context.accesses; ++k) {
      const Index digit = divide(context.builder, coordinate, axis.levels[k].size, lanes);
      address = address + digit * axis.levels[k].stride;
      coordinate = coordinate + digit * -axis.levels[k].size;
    }
    address = address + coordinate * axis.levels.back().stride;
  }
  return address;
}

}  // namespace tx::loop
