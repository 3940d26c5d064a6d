#include "nest/bounds.h"

#include "nest/maximum.h"

namespace tx::nest {
namespace {

// A bound is computed even at steps where the read that it comes from does not happen, so what it reads of an input
// must be in range by itself.
Expr with_safe_reads(const Expr& expr, const Facts& facts) {
  return map_atoms(expr, [&](const AtomPtr& atom) {
    Exprs operands;
    for (const Expr& operand : atom->operands) {
      Expr safe = with_safe_reads(operand, facts);
      if (tensor_of(*atom))
        safe = simplify(min_of({max_of({safe, 0}), *tensor_of(*atom)->shape[operands.size()] - 1}), facts);
      operands.push_back(std::move(safe));
    }
    return with_operands(atom, std::move(operands));
  });
}

// The highest value of `index`, but not above `limit`.
std::optional<Expr> highest(const Expr& index, const std::optional<Expr>& limit, bool is_known_in_range,
                            const Loops& loops, const Facts& outside) {
  const Maximum maximum = maximum_over(index, loops, outside);
  if (!maximum.value) return limit;
  const Expr value = with_safe_reads(*maximum.value, outside);
  const bool is_really_read = is_known_in_range && maximum.is_exact && maximum.has_a_step;
  return is_really_read || !limit ? value : simplify(min_of({value, *limit}), outside);
}

}  // namespace

std::optional<Region> region_read(const Block& block, const TensorPtr& tensor, const Facts& outside) {
  const size_t rank = tensor->shape.size();
  std::vector<Exprs> firsts(rank), lasts(rank);
  bool is_read = false;
  for (const Statement& statement : block) {
    for_each_load(statement, [&](const Formula& load, const Loops& loops) {
      if (load.tensor != tensor) return;
      is_read = true;
      for (size_t dim = 0; dim < rank; ++dim) {
        const std::optional<Expr>& extent = tensor->shape[dim];
        const Expr& index = load.indices[dim];
        const std::optional<Expr> last =
            highest(index, extent ? std::optional(*extent - 1) : extent, !load.is_checked_late, loops, outside);
        if (!last) {
          throw RuleError(str("Dimension ", dim, " of ", tensor->name, " has no end, and its index ", text_of(index),
                              " has no bound where ", tensor->name,
                              " is computed\nCompute it at a loop further in, or give it a size."));
        }
        lasts[dim].push_back(*last);
        firsts[dim].push_back(-*highest(-index, 0, !load.is_checked_late, loops, outside));
      }
    });
  }
  if (!is_read) return std::nullopt;
  Region region;
  for (size_t dim = 0; dim < rank; ++dim) {
    const Expr first = simplify(min_of(firsts[dim]), outside), last = simplify(max_of(lasts[dim]), outside);
    region.origin.push_back(first);
    region.ends.push_back(last + 1);
    region.extents.push_back(simplify(max_of({0, last - first + 1}), outside));
  }
  return region;
}

}  // namespace tx::nest
