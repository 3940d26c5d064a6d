#include "ir/size_guards.h"

#include <algorithm>

#include "support/prover.h"

namespace tx {

bool holds_for_all_sizes(const Size& not_negative) {
  Sizes shifted;
  symbolic::Facts bounds;
  for (int64_t k = 0; k < not_negative.symbol_count(); ++k) {
    shifted.push_back(Size::symbol(k) + kLowestSymbol);
    bounds.push_back((kHighestSymbol - shifted.back()).expr());
  }
  try {
    const Size claim = not_negative.with(shifted);
    const bool is_large = claim.expr().constant > kHighestSymbol / 2;
    return claim.is_surely_not_negative() || (is_large && symbolic::proves_not_negative(claim.expr(), bounds));
  } catch (const symbolic::Overflow&) {
    return false;
  }
}

std::optional<std::vector<SizeGuards::Binding>> SizeGuards::bindings_in(const Sizes& inputs, int64_t symbols) {
  std::vector<Binding> bindings;
  for (int64_t k = 0; k < symbols; ++k) {
    const auto found = std::ranges::find_if(inputs, [&](const Size& size) {
      const symbolic::Expr expr = size.expr();
      return expr.terms.size() == 1 && Size::symbol(k) * expr.terms[0].coefficient + expr.constant == size;
    });
    if (found == inputs.end()) return std::nullopt;
    bindings.push_back(
        {static_cast<size_t>(found - inputs.begin()), found->expr().terms[0].coefficient, found->expr().constant});
  }
  return bindings;
}

SizeGuards::SizeGuards(Sizes inputs) : inputs_(std::move(inputs)) {
  int64_t symbols = 0;
  for (const Size& size : inputs_) symbols = std::max(symbols, size.symbol_count());
  const auto bindings = bindings_in(inputs_, symbols);
  if (!bindings) throw RuleError("a symbol cannot be read from the sizes of the inputs");
  bindings_ = *bindings;
}

bool SizeGuards::hold(const Ints& values) const {
  try {
    return std::ranges::all_of(guards_, [&](const auto& guard) {
      const int64_t value = guard.second.at(values);
      return guard.first == Test::NotNegative ? value >= 0 : (value == 0) == (guard.first == Test::Zero);
    });
  } catch (const symbolic::Overflow&) {
    return false;
  }
}

std::optional<Ints> SizeGuards::match(const Ints& numbers) const {
  if (numbers.size() != inputs_.size()) return std::nullopt;
  Ints values;
  try {
    for (const auto& [position, factor, offset] : bindings_) {
      values.push_back(symbolic::checked_sum(numbers[position], -offset) / factor);
      if (values.back() < kLowestSymbol || values.back() > kHighestSymbol) return std::nullopt;
    }
    for (size_t k = 0; k < numbers.size(); ++k) {
      if (inputs_[k].at(values) != numbers[k]) return std::nullopt;
    }
  } catch (const symbolic::Overflow&) {
    return std::nullopt;
  }
  return hold(values) ? std::optional(std::move(values)) : std::nullopt;
}

}  // namespace tx
