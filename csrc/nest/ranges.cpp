#include "nest/ranges.h"

#include "nest/search.h"

namespace tx::nest {

void check_read(const DoubtfulRead& read, const Bindings& sizes) {
  const Loops loops = substitute(read.loops, sizes);
  const Expr index = substitute(read.indices[read.dim], sizes);
  const std::optional<Expr>& declared = read.tensor->shape[read.dim];
  const Expr extent = substitute(declared.value_or(0), sizes);
  if (has(loops, AtomKind::Size) || has(index, AtomKind::Size) || has(extent, AtomKind::Size)) return;

  SearchResult result = find_step(-index - 1, loops);
  if (declared && !result.step && !result.gave_up) result = find_step(index - extent, loops);
  if (!result.step && !result.gave_up) return;

  const std::string what = str(read.reader, " reads ", read.tensor->name, "[",
                               join(read.indices, [](const Expr& each) { return text_of(each, true); }), "]");
  if (!result.step) throw RuleError(what + ", which could not be shown to be in range\nClamp the index.");
  Bindings step = sizes;
  step.merge(*result.step);
  throw RuleError(
      str(what, " out of range: index ", evaluate(index, step), " in dimension ", read.dim,
          declared ? str(", which has size ", extent.constant) : "", step.empty() ? "" : ", at ",
          join(step, [](const auto& known) { return text_of(known.first) + " = " + text_of(known.second); }),
          "\nClamp the index, or change a shape. A negative index does not wrap."));
}

void check_magnitudes(const Nest& nest, const Bindings& sizes) {
  Box box;
  for (const auto& [size, value] : sizes) box[size] = {value.constant, value.constant};
  for (const Statement& outermost : nest.body) {
    for_each_statement(outermost, [&](const Statement& statement, const Loops&) {
      if (const auto* loop = std::get_if<For>(&statement)) {
        const auto& [variable, begin, end] = loop->loop;
        const int64_t lowest = span_of(begin, box).lowest;
        box[variable] = {lowest, std::max(lowest, span_of(end, box).highest - 1)};
        span_of(end - begin, box);
      }
      for (const Expr& expr : exprs_of(statement)) span_of(expr, box);
    });
  }
}

}  // namespace tx::nest
