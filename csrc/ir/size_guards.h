// What must hold of a call's sizes for a recording to serve it.
#pragma once

#include "support/size.h"

namespace tx {

// Of the symbols of a recording. A size of 0 or 1 has a recording of its own.
inline constexpr int64_t kLowestSymbol = 2, kHighestSymbol = int64_t{1} << 40;

// Whether it is at least 0 for all symbols within those bounds. False where no proof is found.
bool holds_for_all_sizes(const Size& not_negative);

class SizeGuards {
 public:
  enum class Test : uint8_t { NotNegative, Zero, NotZero };

  // `inputs` are the formulas of a call's integers. For each symbol, one must be linear in it and have no other.
  explicit SizeGuards(Sizes inputs);

  void add(Test test, const Size& size) { guards_.emplace_back(test, size); }
  bool hold(const Ints& values) const;
  // The values of the symbols.
  std::optional<Ints> match(const Ints& numbers) const;

  // The integer at `position` is factor * symbol + offset.
  struct Binding {
    size_t position;
    int64_t factor, offset;
  };
  // Nothing if some symbol has none.
  static std::optional<std::vector<Binding>> bindings_in(const Sizes& inputs, int64_t symbols);

 private:
  Sizes inputs_;
  std::vector<Binding> bindings_;
  std::vector<std::pair<Test, Size>> guards_;
};

}  // namespace tx
