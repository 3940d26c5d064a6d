#include "storage/offset_formulas.h"

#include <algorithm>
#include <map>

namespace tx::storage {

void stack_on_arena(loop::Program& program, const Temporaries& temporaries, const Ints& usual_offsets) {
  // Each formula gets a symbol, so that those which build on it stay short.
  std::map<std::pair<const void*, int64_t>, Size> symbols;
  const auto named = [&](const Size& formula) {
    if (!formula.is_symbolic()) return formula;
    const auto [entry, is_new] =
        symbols.emplace(formula.key(), Size::symbol(program.symbol_count + std::ssize(program.formulas)));
    if (is_new) program.formulas.push_back(formula);
    return entry->second;
  };
  // The arena's height from each moment on.
  std::map<int64_t, Size> heights = {{0, program.arena_bytes}};
  const auto highest = [&](auto begin, auto end) {
    Size most = begin->second;
    while (++begin != end) {
      if (begin->second != most) most = named(Size(symbolic::max_of({most.expr(), begin->second.expr()})));
    }
    return most;
  };
  const auto cut_at = [&](int64_t moment) {
    return heights.emplace(moment, std::prev(heights.upper_bound(moment))->second).first;
  };

  Ints order = count_up(std::ssize(usual_offsets));
  std::ranges::stable_sort(order, {}, [&](int64_t k) { return usual_offsets[k]; });
  for (const int64_t k : order) {
    loop::Buffer& buffer = program.buffers[temporaries.ids[k]];
    const auto begin = cut_at(temporaries.requests[k].lower), end = cut_at(temporaries.requests[k].upper);
    const Size bytes =
        (buffer.type.bytes() + 2 * program.guard_bytes + kArenaAlignment - 1) / kArenaAlignment * kArenaAlignment;
    buffer.offset = highest(begin, end);
    begin->second = named(buffer.offset + named(bytes));
    heights.erase(std::next(begin), end);
  }
  program.arena_bytes = highest(heights.begin(), heights.end());
}

}  // namespace tx::storage
