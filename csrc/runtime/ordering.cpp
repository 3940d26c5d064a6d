#include "runtime/ordering.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"

namespace tx::runtime {
namespace {

constexpr int64_t kBlock = 64;

// Keeps the best `count` so far in a heap with the worst on top. Once that is good, few keys beat it, and a block with
// none is passed over by one vectorised comparison.
template <class Key, bool kIsFalling>
void order_row(const Key* keys, int64_t length, int64_t count, int64_t* positions) {
  const auto is_less = [](Key a, Key b) { return a < b || (b != b && a == a); };
  const auto precedes = [&](int64_t first, int64_t second) {
    const Key a = keys[kIsFalling ? second : first], b = keys[kIsFalling ? first : second];
    return is_less(a, b) || (!is_less(b, a) && first < second);
  };
  int64_t* const end = positions + count;
  std::iota(positions, end, 0);
  if (count < length) std::make_heap(positions, end, precedes);
  for (int64_t start = count; start < length; start += kBlock) {
    if (start + kBlock <= length) {
      const Key worst = keys[positions[0]];
      int losers = 0;
      for (int64_t k = 0; k < kBlock; ++k) losers += kIsFalling ? keys[start + k] <= worst : keys[start + k] >= worst;
      if (losers == kBlock) continue;
    }
    for (int64_t position = start; position < std::min(start + kBlock, length); ++position) {
      if (!precedes(position, positions[0])) continue;
      std::pop_heap(positions, end, precedes);
      end[-1] = position;
      std::push_heap(positions, end, precedes);
    }
  }
  std::sort(positions, end, precedes);
}

template <class Key>
void order_all(const void* keys, int64_t rows, int64_t length, bool is_falling, int64_t count, int64_t* positions) {
  for (int64_t row = 0; row < rows; ++row) {
    (is_falling ? order_row<Key, true> : order_row<Key, false>)(static_cast<const Key*>(keys) + row * length, length,
                                                                count, positions + row * count);
  }
}

}  // namespace

void order_rows(const void* keys, DType dtype, int64_t rows, int64_t length, bool is_falling, int64_t count,
                int64_t* positions) {
  // In the order of DType.
  constexpr decltype(&order_all<float>) kByDType[] = {order_all<uint8_t>, order_all<uint8_t>, order_all<int8_t>,
                                                      order_all<int16_t>, order_all<int32_t>, order_all<int64_t>,
                                                      order_all<float>,   order_all<double>};
  TX_ASSERT(!is_opaque(dtype), "cannot order ", name_of(dtype));
  kByDType[static_cast<int>(dtype)](keys, rows, length, is_falling, count, positions);
}

}  // namespace tx::runtime
