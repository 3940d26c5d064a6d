#include "nest/lifetimes.h"

#include <algorithm>

namespace tx::nest {
namespace {

// Whether each element of `source` is read only to compute the same element of `target`.
bool reads_only_in_place(const Statement& loops, const TensorPtr& source, const TensorPtr& target) {
  bool is_in_place = true;
  for_each_statement(loops, [&](const Statement& statement, const Loops&) {
    const FormulaPtr formula = formula_of(statement);
    if (!formula) return;
    const auto* store = std::get_if<Store>(&statement);
    for_each_part(formula, [&](const FormulaPtr& part) {
      if (part->tensor == source) is_in_place &= store && store->tensor == target && part->indices == store->indices;
    });
  });
  return is_in_place;
}

class LifetimeFinder {
 public:
  explicit LifetimeFinder(const PlacedNest& placed) : buffers_(placed.buffers) {
    for (size_t k = 0; k < buffers_.size(); ++k) {
      if (!buffers_[k].is_on_heap) positions_[buffers_[k].tensor] = k;
    }
    walk(placed.nest->body, nullptr);
  }

  std::vector<Lifetime> lifetimes;

 private:
  // The statements of a block, by position, that fill a buffer and that read it last.
  struct Uses {
    const Window* window;
    size_t fill = 0, last_read = 0;
  };

  // `term` is that of the reduction around the block, which is read at the block's end.
  void walk(Block block, const FormulaPtr& term) {
    if (term) block.push_back(Store{nullptr, {}, term});
    std::vector<Uses> windows;
    Ints times;
    for (size_t k = 0; k < block.size(); ++k) {
      times.push_back(now_++);
      if (const auto* loop = std::get_if<For>(&block[k])) walk(loop->body, formula_of(block[k]));
      const auto* window = std::get_if<Window>(&block[k]);
      if (window && positions_.contains(window->tensor)) windows.push_back({window});
    }
    times.push_back(now_++);
    if (!windows.empty()) find_uses(block, windows);

    std::map<size_t, size_t> open_to_heirs;  // a lifetime, by its newest member's place in `windows`
    for (size_t k = 0; k < windows.size(); ++k) {
      const auto earlier = std::ranges::find_if(
          open_to_heirs, [&](const auto& entry) { return can_overwrite(windows[k], windows[entry.first], block); });
      if (earlier == open_to_heirs.end()) {
        open_to_heirs[k] = lifetimes.size();
        lifetimes.push_back({{}, times[windows[k].fill], 0});
      } else {
        open_to_heirs[k] = earlier->second;
        open_to_heirs.erase(earlier);
      }
      Lifetime& lifetime = lifetimes[open_to_heirs[k]];
      lifetime.buffers.push_back(positions_.at(windows[k].window->tensor));
      lifetime.upper = times[windows[k].last_read + 1];
    }
  }

  static void find_uses(const Block& block, std::vector<Uses>& windows) {
    std::map<TensorPtr, size_t> fills, last_reads;
    for (size_t k = 0; k < block.size(); ++k) {
      for_each_load(block[k], [&](const Formula& load, const Loops&) { last_reads[load.tensor] = k; });
      for_each_statement(block[k], [&](const Statement& statement, const Loops&) {
        if (const auto* store = std::get_if<Store>(&statement)) fills[store->tensor] = k;
      });
    }
    for (Uses& uses : windows) {
      uses.fill = fills.at(uses.window->tensor);
      uses.last_read = last_reads.at(uses.window->tensor);
    }
  }

  bool can_overwrite(const Uses& heir, const Uses& earlier, const Block& block) const {
    const Window &target = *heir.window, &source = *earlier.window;
    return earlier.last_read == heir.fill && target.origin == source.origin && target.extents == source.extents &&
           size_of(target.tensor->dtype) == size_of(source.tensor->dtype) &&
           buffers_[positions_.at(target.tensor)].memory == buffers_[positions_.at(source.tensor)].memory &&
           reads_only_in_place(block[heir.fill], source.tensor, target.tensor);
  }

  const std::vector<PlacedBuffer>& buffers_;
  std::map<TensorPtr, size_t> positions_;
  int64_t now_ = 0;
};

}  // namespace

std::vector<Lifetime> find_lifetimes(const PlacedNest& placed) { return LifetimeFinder(placed).lifetimes; }

}  // namespace tx::nest
