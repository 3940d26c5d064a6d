// The int64s through which a run tells the machine code its sizes and its layout, so that one compile serves all.
#pragma once

#include "nest/offsets.h"

namespace tx::nest {

class Frame {
 public:
  explicit Frame(const PlacedNest& placed) : placed_(placed) {}

  static constexpr int64_t kThreads = 0;
  static constexpr int64_t kThreadStride = 1;  // in bytes
  int64_t position_of_size(size_t size) const { return 2 + static_cast<int64_t>(size); }
  // Of its offset in the arena, in elements.
  int64_t position_of_buffer(size_t buffer) const { return position_of_size(placed_.nest->sizes.size() + buffer); }
  int64_t length() const { return position_of_buffer(placed_.buffers.size()); }

  Ints fill(const Bindings& sizes, const NestLayout& layout, int64_t threads) const {
    Ints frame = {threads, layout.thread_stride};
    for (const Expr& size : placed_.nest->sizes) frame.push_back(evaluate(size, sizes));
    for (size_t k = 0; k < layout.buffers.size(); ++k) {
      frame.push_back(layout.buffers[k].arena_offset / size_of(placed_.buffers[k].tensor->dtype));
    }
    return frame;
  }

 private:
  const PlacedNest& placed_;
};

}  // namespace tx::nest
